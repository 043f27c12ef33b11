// How weights are stored as integers: the quantised formats, and 16-bit floats too.
//
// A panel is a series of steps, each of four inputs. A step has the operands of add_pairs: the
// first two inputs for each of the panel's two vectors, then the other two. Narrow codes of several
// operands share 16 bits, so shifts alone unpack them. Scales lie apart, as [groups, kPanelColumns].
#pragma once

#include "fp8.h"
#include "packing.h"

namespace shoal::SHOAL_ISA {

// Which of a vector's int16 is a lane's first or second.
constexpr int64_t pair_place(int64_t lane, int64_t which) {
#ifdef SHOAL_PAIRS_APART
  return which * kLanes + lane;
#else
  return 2 * lane + which;
#endif
}

// A format is built from one vector of a group's scales.
template <int CodeBits>
struct Pairs {
  static constexpr int kFields = 16 / CodeBits, kTurns = 2;  // in a step
  static constexpr int64_t kStepBytes = kStepInputs * kPanelColumns * CodeBits / 8;
  static constexpr int kOffset = 0;  // added to each code as it is stored
  static constexpr bool kIsW8A8 = false, kIsSlowToDecode = false;
  using Code = int16_t;  // as it is multiplied, and so as `write` takes it
  using Scale = uint32_t;

  // The first bit of a code, within its step.
  static int64_t place(int64_t column, int64_t k) {
    const int64_t operand = k / 2 * 2 + column / kLanes, slot = pair_place(column % kLanes, k % 2);
    return (operand / kFields * 2 * kLanes + slot) * 16 + operand % kFields * CodeBits;
  }
  static SHOAL_INLINE ShortBits word(const char* step, int operand) {
    return load<ShortBits>(step + operand / kFields * sizeof(Vec));
  }
  static SHOAL_INLINE void write(char* step, int operand, Bits two) {
    set_bits(step + operand / kFields * sizeof(Vec), as_pairs(two) << operand % kFields * CodeBits);
  }
  static SHOAL_INLINE Ints add(Ints sums, int32_t x, Ints weights) {
    return add_pairs(sums, x, weights);
  }
  static SHOAL_INLINE Vec scale(Bits scales) { return (Vec)scales; }
  SHOAL_INLINE void set(Bits) {}
};

// Rounded in blocks, as activations are. Most 16-bit floats survive that exactly.
struct Int16 : Pairs<16> {
  static constexpr Fit kFit = kWeightFit;

  static Vec widen(const uint16_t* floats) { return load_half(floats); }
  static int16_t read(const char* step, int64_t column, int64_t k) {
    return load<int16_t>(step + place(column, k) / 8);
  }
  SHOAL_INLINE Ints decode(const char* step, int operand) const {
    return (Ints)word(step, operand);
  }
};

// The same for bf16, in three quarters of the room. Its integers have only eight significant bits,
// so each is a byte times a signed power of two. A step is the bytes, then the powers' nibbles.
struct Float12 : Pairs<8> {
  static constexpr int64_t kNibblesOffset = Pairs<8>::kStepBytes, kStepBytes = 3 * sizeof(Vec);
  static constexpr bool kIsSlowToDecode = true;
  static constexpr int8_t kPowers[16] = {1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64};
  static constexpr Fit kFit{255 * 64, kWeightFit.most_norm, kWeightFit.factor_bits};

  static Vec widen(const uint16_t* floats) { return (Vec)((Bits)load_shorts(floats) << 16); }
  static int16_t read(const char* step, int64_t column, int64_t k) {
    const int64_t byte = place(column, k) / 8;
    const int nibble = step[kNibblesOffset + byte % sizeof(Vec)] >> k / 2 * 4 & 15;
    return static_cast<uint8_t>(step[byte]) * kPowers[nibble];
  }
  static SHOAL_INLINE void write(char* step, int operand, Bits two) {
    const Shorts codes = (Shorts)as_pairs(two);
    Shorts sizes = codes < 0 ? -codes : codes, nibbles = (codes < 0) & 8;
    SHOAL_UNROLL
    for (int power = 0; power < 6; ++power) {
      nibbles = sizes > 255 ? nibbles + 1 : nibbles, sizes = sizes > 255 ? sizes >> 1 : sizes;
    }
    set_bits(step + operand / 2 * sizeof(Vec), (ShortBits)(sizes & 255) << operand % 2 * 8);
    set_bits(step + kNibblesOffset, (ShortBits)nibbles << (operand % 2 * 8 + operand / 2 * 4));
  }
  SHOAL_INLINE Ints decode(const char* step, int operand) const {
    const Bits nibbles = load<Bits>(step + kNibblesOffset) >> operand / 2 * 4 & 0x0f0f0f0f;
    const Ints powers = look_up_bytes(kPowers, (Ints)nibbles);
    return multiply_bytes((Ints)word(step, operand), powers, operand % 2);
  }
};

struct Int8 : Pairs<8> {
  static int16_t read(const char* step, int64_t column, int64_t k) {
    return static_cast<int8_t>(step[place(column, k) / 8]);
  }
  SHOAL_INLINE Ints decode(const char* step, int operand) const {
    return (Ints)((Shorts)(word(step, operand) << (8 - operand % 2 * 8)) >> 8);
  }
};

// A scale's last five bits are its zero point.
struct Int4 : Pairs<4> {
  static constexpr bool kIsSlowToDecode = true;

  ShortBits zeros;

  static SHOAL_INLINE Vec scale(Bits scales) { return (Vec)(scales & ~31u); }
  SHOAL_INLINE void set(Bits scales) {
    const Bits each = scales & 31;
    zeros = (ShortBits)(each | each << 16);
    if constexpr (pair_place(0, 1) != 1) {
      for (int i = 0; i < 2 * kLanes; ++i) zeros[i] = each[i % kLanes];
    }
  }
  SHOAL_INLINE Ints decode(const char* step, int operand) const {
    return (Ints)((word(step, operand) >> 4 * operand & 15) - zeros);
  }
};

// E2M1 floats, which are whole numbers once doubled. A scale is a byte: MXFP4's is an exponent, and
// NVFP4's is e4m3.
template <bool IsNvfp4>
struct Fp4 : Pairs<4> {
  static constexpr bool kIsSlowToDecode = true;
  static constexpr int8_t kDoubles[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  using Scale = int8_t;

  static SHOAL_INLINE Vec scale(Bits scales) {
    return (IsNvfp4 ? decode_fp8(scales, 0) : (Vec)((scales & 255) << 23)) * splat(0.5f);
  }
  SHOAL_INLINE Ints decode(const char* step, int operand) const {
    const ShortBits places = word(step, operand) >> 4 * operand << 8 & 0x0f00;
    return (Ints)((Shorts)look_up_bytes(kDoubles, (Ints)places) >> 8);
  }
};

#ifdef SHOAL_QUAD_OFFSET
// A step is one operand of add_quads for each vector.
struct W8A8 : Pairs<8> {
  static constexpr int kTurns = 1, kOffset = kQuadOffset;
  static constexpr bool kIsW8A8 = true;
  using Code = uint8_t;

  static SHOAL_INLINE void write(char* step, int operand, Bits four) {
    set_bits(step + operand * sizeof(Vec), four);
  }
  static SHOAL_INLINE Ints add(Ints sums, int32_t x, Ints weights) {
    return add_quads(sums, x, weights);
  }
  SHOAL_INLINE Ints decode(const char* step, int operand) const {
    return load<Ints>(step + operand * sizeof(Vec));
  }
};
#else
struct W8A8 : Int8 {
  static constexpr bool kIsW8A8 = true;
};
#endif

template <class Format>
constexpr int64_t panel_bytes(int64_t inputs) {
  return ceil_div(inputs, kStepInputs) * Format::kStepBytes;
}

template <class Format, class Stage>
void pack_steps(Pool& pool, char* packed, int64_t first, int64_t rows, int64_t inputs,
                const Stage& stage) {
  const auto write = [&](int64_t panel, int64_t k, int vector, Bits codes) {
    char* step = packed + panel * panel_bytes<Format>(inputs) + k / kStepInputs * Format::kStepBytes;
    const int operand = k % kStepInputs + vector;  // k is even
    Format::write(step, operand, codes);
  };
  pack_rows<typename Format::Code>(pool, first, rows, inputs, kStepInputs, stage, write);
}

// From codes[rows, inputs] and scales[rows, groups].
template <class Format>
void pack_codes(Pool& pool, const uint8_t* codes, const typename Format::Scale* scales, char* packed,
                typename Format::Scale* packed_scales, int64_t first, int64_t rows, int64_t inputs,
                int64_t groups) {
  pack_steps<Format>(pool, packed, first, rows, inputs, codes_from(codes, inputs, Format::kOffset));
  pack_values(pool, scales, packed_scales, first, rows, groups);
}

// From source[rows, inputs], in the format's own type of float.
template <class Format>
void round_and_pack(Pool& pool, const uint16_t* source, char* packed, float* scales, int64_t first,
                    int64_t rows, int64_t inputs) {
  const int64_t blocks = ceil_div(inputs, kBlockInputs);
  const auto round = [&](int64_t row, int64_t start, int64_t size, int16_t* codes) {
    const uint16_t* from = source + row * inputs + start;
    uint16_t padded[kBlockInputs];
    if (size < kBlockInputs) {
      std::fill(std::copy_n(from, size, padded), std::end(padded), 0);
      from = padded;
    }
    float wide[kBlockInputs];
    for (int64_t i = 0; i < kBlockInputs; i += kLanes) store(wide + i, Format::widen(from + i));
    const int64_t output = first + row, block = output / kPanelColumns * blocks + start / kBlockInputs;
    scales[block * kPanelColumns + output % kPanelColumns] =
        round_block(wide, kBlockInputs, Format::kFit, codes);
  };
  pack_steps<Format>(pool, packed, first, rows, inputs, round);
}

template <class Format>
void embed_integers(Pool& pool, const char* packed, const float* scales, int64_t group,
                    const int32_t* ids, float* out, int64_t tokens, int64_t width, int64_t first,
                    int64_t rows, float scale) {
  const auto read = [&](int64_t panel, int64_t column, int64_t k) {
    const int64_t step = panel * ceil_div(width, kStepInputs) + k / kStepInputs;
    const int64_t block = panel * ceil_div(width, group) + k / group;
    const int16_t code = Format::read(packed + step * Format::kStepBytes, column, k % kStepInputs);
    return code * scales[block * kPanelColumns + column];
  };
  embed_rows(pool, ids, out, tokens, width, first, rows, scale, read);
}

}  // namespace shoal::SHOAL_ISA
