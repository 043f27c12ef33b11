// How weights are stored as integers: the quantised formats, and 16-bit floats too.
//
// A panel is a series of steps, each of four inputs. A step has the operands of add_pairs: the
// first two inputs for each of the panel's two vectors, then the other two. Narrow codes of several
// operands share 16 bits, so shifts alone unpack them. Scales lie apart, as [groups, kPanelColumns].
#pragma once

#include "fp8.h"
#include "rounding.h"
#include "weights.h"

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
  using Scale = uint32_t;

  // The first bit of a code, within its step.
  static int64_t place(int64_t column, int64_t k) {
    const int64_t operand = k / 2 * 2 + column / kLanes, slot = pair_place(column % kLanes, k % 2);
    return (operand / kFields * 2 * kLanes + slot) * 16 + operand % kFields * CodeBits;
  }
  static SHOAL_INLINE ShortBits word(const char* step, int operand) {
    return load<ShortBits>(step + operand / kFields * sizeof(Vec));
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
  static void write(char* step, int64_t column, int64_t k, int16_t code) {
    std::memcpy(step + place(column, k) / 8, &code, sizeof code);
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
  static void write(char* step, int64_t column, int64_t k, int16_t code) {
    const int64_t byte = place(column, k) / 8;
    const int size = std::abs(code), power = 24 - __builtin_clz(size | 255);
    step[byte] = size >> power;
    step[kNibblesOffset + byte % sizeof(Vec)] |= (power | 8 * (code < 0)) << k / 2 * 4;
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

  static int64_t place(int64_t column, int64_t k) { return (column * kStepInputs + k) * 8; }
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

// Copies codes[rows, inputs] and scales[rows, groups] into outputs first, first + 1, ... of a
// zeroed weight.
template <class Format>
void pack_codes(Pool& pool, const uint8_t* codes, const typename Format::Scale* scales, char* packed,
                typename Format::Scale* packed_scales, int64_t first, int64_t rows, int64_t inputs,
                int64_t groups) {
  each_output(pool, first, rows, [&](int64_t row, int64_t panel, int64_t column) {
    char* own = packed + panel * panel_bytes<Format>(inputs);
    for (int64_t start = 0; start < kStepInputs; ++start) {
      const int64_t bit = Format::place(column, start);
      char* to = own + bit / 8;
      for (int64_t k = start; k < inputs; k += kStepInputs, to += Format::kStepBytes) {
        *to |= (codes[row * inputs + k] + Format::kOffset) << bit % 8;
      }
    }
    for (int64_t g = 0; g < groups; ++g) {
      packed_scales[(panel * groups + g) * kPanelColumns + column] = scales[row * groups + g];
    }
  });
}

// Likewise from source[rows, inputs], in the format's own type of float.
template <class Format>
void round_and_pack(Pool& pool, const uint16_t* source, char* packed, float* scales, int64_t first,
                    int64_t rows, int64_t inputs) {
  const int64_t blocks = ceil_div(inputs, kBlockInputs);
  each_output(pool, first, rows, [&](int64_t row, int64_t panel, int64_t column) {
    char* step = packed + panel * panel_bytes<Format>(inputs);
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t start = block * kBlockInputs, size = std::min(kBlockInputs, inputs - start);
      int16_t codes[kBlockInputs];
      uint16_t narrow[kBlockInputs] = {};
      float wide[kBlockInputs];
      std::copy_n(source + row * inputs + start, size, narrow);
      for (int64_t i = 0; i < size; i += kLanes) store(wide + i, Format::widen(narrow + i));
      const float unit = round_block(wide, size, Format::kFit, codes);
      scales[(panel * blocks + block) * kPanelColumns + column] = unit;
      for (int64_t i = 0; i < size; i += kStepInputs, step += Format::kStepBytes) {
        SHOAL_UNROLL
        for (int64_t k = 0; k < kStepInputs; ++k) Format::write(step, column, k, codes[i + k]);
      }
    }
  });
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
