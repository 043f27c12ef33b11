// Weights in e4m3, whose range is too wide for int16. They multiply as floats.
//
// A panel is [inputs / 2, kLanes] of 32 bits. A lane's word holds the codes of two inputs, for that
// lane's column in each of the panel's two vectors in turn. Scales lie apart, as [groups,
// kPanelColumns].
#pragma once

#include "linear.h"
#include "packing.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t fp8_panel_words(int64_t inputs) { return ceil_div(inputs, 2) * kLanes; }

// It never passes through a subnormal float, which some processors are very slow on.
SHOAL_INLINE inline Vec decode_fp8(Bits word, int field) {
  const Bits top = word << (24 - 8 * field);
  const Vec as_normal = (Vec)((top >> 4 & 0x07f00000) + (120 << 23));
  // With an exponent of 0 the leading one isn't there, and only then is the second less.
  const Vec size = min(as_normal, fma(as_normal, splat(2), splat(-0x1p-6f)));
  return (Vec)((Bits)size | (top & 0x80000000));
}

// To the nearest code, in each lane's low byte. No magnitude may round to more than 448.
inline Bits encode_fp8(Vec x) {
  const Vec size = max(x, -x);
  // Adding a number with 20 more bits before its point leaves three after ours.
  const Vec shifter = (Vec)((Bits)max(size, splat(0x1p-6f)) & 0x7f800000) * splat(0x1p20f);
  const Vec shifted = size + shifter;
  const Bits normal = ((Bits)(shifted - shifter) >> 20) - (120 << 3);
  return (size < splat(0x1p-6f) ? (Bits)shifted & 15 : normal) | ((Bits)x >> 24 & 128);
}

// Copies codes[rows, inputs] and scales[rows, groups] into outputs first, first + 1, ... of a
// zeroed weight.
inline void pack_fp8(Pool& pool, const uint8_t* codes, const float* scales, uint32_t* packed,
                     float* packed_scales, int64_t first, int64_t rows, int64_t inputs,
                     int64_t groups) {
  const auto write = [&](int64_t panel, int64_t k, int vector, Bits two) {
    set_bits(packed + panel * fp8_panel_words(inputs) + k / 2 * kLanes, two << 8 * vector);
  };
  pack_rows<int16_t>(pool, first, rows, inputs, 2, codes_from(codes, inputs), write);
  pack_values(pool, scales, packed_scales, first, rows, groups);
}

// A strip's two panels. `group` is even, or else the whole row.
struct Fp8Panels {
  const uint32_t* words[2];
  const float* scales[2];
  int64_t inputs, group;

  // Calls use(k, weights) in order of k, with two vectors from each of `Panels` panels.
  template <int Panels, class Use>
  SHOAL_INLINE void decode(int first, Use use) const {
    const uint32_t* from[] = {words[first], words[1]};
    for (int64_t k = 0, g = 0; k < inputs; ++g) {
      Vec factors[2 * Panels];
      SHOAL_UNROLL
      for (int v = 0; v < 2 * Panels; ++v) {
        factors[v] = load(scales[first + v / 2] + g * kPanelColumns + v % 2 * kLanes);
      }
      const auto one_input = [&](int j) SHOAL_INLINE {
        Vec weights[2 * Panels];
        SHOAL_UNROLL
        for (int v = 0; v < 2 * Panels; ++v) {
          weights[v] = decode_fp8(load<Bits>(from[v / 2]), 2 * j + v % 2) * factors[v];
        }
        use(k + j, weights);
      };
      const int64_t end = std::min(k + group, inputs);
      for (; k + 2 <= end; k += 2) {
        one_input(0), one_input(1);
        SHOAL_UNROLL
        for (int p = 0; p < Panels; ++p) {
          __builtin_prefetch((from[p] += kLanes) + kPrefetchLeadBytes / 4, 0, 2);
        }
      }
      if (k < end) one_input(0);
      k = end;
    }
  }
};

template <int Rows>
__attribute__((noinline)) void fp8_tile(const Strip& strip, const Fp8Panels& codes,
                                        int first_panel) {
  Tile<Rows> tile;
  tile.clear();
  const auto add = [&](int64_t k, const Vec* weights) SHOAL_INLINE {
    tile.each([&](int r, int v, Vec& sum) SHOAL_INLINE {
      sum = fma(splat(strip.x[r * strip.x_stride + k]), weights[v], sum);
    });
  };
  codes.decode<Tile<Rows>::kVectors / 2>(first_panel, add);
  tile.each([&](int r, int v, Vec sum) SHOAL_INLINE {
    strip.put(r, first_panel + v / 2, v % 2, sum);
  });
}

// One tile of rows decodes in its registers. More share a copy of the panels, decoded once. The
// weights and the order of the sum are the same either way.
inline void linear_fp8(Pool& pool, const uint32_t* packed, const float* scales, int64_t group,
                       const float* x, const float* bias, const int32_t* starts, float* out,
                       int64_t rows, int64_t x_width, int64_t inputs, int64_t outputs,
                       int64_t count) {
  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count};
  // In one part, since each would decode the strip again.
  each_strip(pool, matmul, false, [&](const Strip& strip) {
    Fp8Panels codes{{}, {}, inputs, group};
    for (int p = 0; p < 2; ++p) {
      codes.words[p] = packed + strip.panels[p] * fp8_panel_words(inputs);
      codes.scales[p] = scales + strip.panels[p] * ceil_div(inputs, group) * kPanelColumns;
    }
    if (strip.tiles() == 1) {
      return strip.each_tile([&](auto height, int64_t, int panel, int64_t) {
        fp8_tile<height()>(strip, codes, panel);
      });
    }
    float* decoded = scratch(kPairColumns * inputs);
    float* panels[] = {decoded, decoded + kPanelColumns * inputs};
    codes.decode<2>(0, [&](int64_t k, const Vec* weights) SHOAL_INLINE {
      SHOAL_UNROLL
      for (int v = 0; v < 4; ++v) {
        store(panels[v / 2] + k * kPanelColumns + v % 2 * kLanes, weights[v]);
      }
    });
    multiply_floats(strip, panels);
  });
}

}  // namespace shoal::SHOAL_ISA
