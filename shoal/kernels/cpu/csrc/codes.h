// How quantised weights are stored.
//
// A panel is [words, kLanes] of 32 bits. A lane's word holds the codes of a few consecutive inputs,
// for that lane's column in each of the panel's two vectors in turn, so shifts alone unpack it.
// The panel's scales lie apart, as [groups, kPanelColumns].
#pragma once

#include "weights.h"

namespace shoal::SHOAL_ISA {

template <int CodeBits>
struct Codes {
  static constexpr int kBits = CodeBits, kInputsPerWord = 16 / CodeBits;

  static int64_t panel_words(int64_t inputs) { return ceil_div(inputs, kInputsPerWord) * kLanes; }
};

// Each format is built from one vector of a group's scales, and decodes field number `field`.
struct Int8 : Codes<8> {
  Vec scale;

  SHOAL_INLINE void set(Bits words) { scale = (Vec)words; }
  SHOAL_INLINE Vec decode(Bits word, int field) const {
    return __builtin_convertvector((Ints)(word << (24 - 8 * field)) >> 24, Vec) * scale;
  }
};

// A scale's last five bits are its zero point.
struct Int4 : Codes<4> {
  Vec scale, offset;

  SHOAL_INLINE void set(Bits words) {
    scale = (Vec)(words & ~31u);
    offset = -__builtin_convertvector((Ints)(words & 31), Vec) * scale;
  }
  SHOAL_INLINE Vec decode(Bits word, int field) const {
    return fma(__builtin_convertvector((Ints)(word >> 4 * field & 15), Vec), scale, offset);
  }
};

// e4m3. It never passes through a subnormal float, which some processors are very slow on.
struct Fp8 : Codes<8> {
  Vec scale;

  SHOAL_INLINE void set(Bits words) { scale = (Vec)words; }
  SHOAL_INLINE Vec decode(Bits word, int field) const {
    const Bits top = word << (24 - 8 * field);
    const Vec as_normal = (Vec)((top >> 4 & 0x07f00000) + (120 << 23));
    // With an exponent of 0 the leading one isn't there, and only then is the second less.
    const Vec size = min(as_normal, fma(as_normal, splat(2), splat(-0x1p-6f)));
    return (Vec)((Bits)size | (top & 0x80000000)) * scale;
  }
};

// Copies codes[rows, inputs] and scales[rows, groups] into outputs first, first + 1, ... of a
// zeroed weight.
template <class Format>
void pack_codes(Pool& pool, const uint8_t* codes, const uint32_t* scales, uint32_t* packed,
                uint32_t* packed_scales, int64_t first, int64_t rows, int64_t inputs,
                int64_t groups) {
  each_output(pool, first, rows, [&](int64_t row, int64_t panel, int64_t column) {
    uint32_t* words = packed + panel * Format::panel_words(inputs) + column % kLanes;
    for (int64_t k = 0; k < inputs; ++k) {
      const int field = k % Format::kInputsPerWord * 2 + column / kLanes;
      const uint32_t code = codes[row * inputs + k];
      words[k / Format::kInputsPerWord * kLanes] |= code << field * Format::kBits;
    }
    for (int64_t g = 0; g < groups; ++g) {
      packed_scales[(panel * groups + g) * kPanelColumns + column] = scales[row * groups + g];
    }
  });
}

}  // namespace shoal::SHOAL_ISA
