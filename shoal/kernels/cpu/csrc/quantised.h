// The matmuls on quantised weights.
#pragma once

#include "codes.h"
#include "linear.h"

namespace shoal::SHOAL_ISA {

// A strip's two panels. `group` is a whole number of words, or else the whole row.
template <class Format>
struct CodePanels {
  const uint32_t *words[2], *scales[2];
  int64_t inputs, group;

  CodePanels(const Strip& strip, const uint32_t* packed, const uint32_t* all_scales, int64_t group)
      : inputs(strip.inputs), group(group) {
    for (int p = 0; p < 2; ++p) {
      words[p] = packed + strip.panels[p] * Format::panel_words(inputs);
      scales[p] = all_scales + strip.panels[p] * ceil_div(inputs, group) * kPanelColumns;
    }
  }

  // Calls use(k, weights) in order of k, with two vectors from each of `Panels` panels.
  template <int Panels, class Use>
  SHOAL_INLINE void decode(int first, Use use) const {
    constexpr int kStep = Format::kInputsPerWord;
    const uint32_t* from[] = {words[first], words[1]};
    for (int64_t k = 0, g = 0; k < inputs; ++g) {
      Format formats[2 * Panels];
      SHOAL_UNROLL
      for (int v = 0; v < 2 * Panels; ++v) {
        formats[v].set(load<Bits>(scales[first + v / 2] + g * kPanelColumns + v % 2 * kLanes));
      }
      const auto one_input = [&](int j) SHOAL_INLINE {
        Vec weights[2 * Panels];
        SHOAL_UNROLL
        for (int v = 0; v < 2 * Panels; ++v) {
          weights[v] = formats[v].decode(load<Bits>(from[v / 2]), 2 * j + v % 2);
        }
        use(k + j, weights);
      };
      const int64_t end = std::min(k + group, inputs);
      for (; k + kStep <= end; k += kStep) {
        SHOAL_UNROLL
        for (int j = 0; j < kStep; ++j) one_input(j);
        SHOAL_UNROLL
        for (int p = 0; p < Panels; ++p) {
          __builtin_prefetch((from[p] += kLanes) + kPrefetchLeadBytes / 4, 0, 2);
        }
      }
      for (int j = 0; k + j < end; ++j) one_input(j);
      k = end;
    }
  }
};

template <class Format, int Rows>
__attribute__((noinline)) void decoding_tile(const Strip& strip, const CodePanels<Format>& codes,
                                             int first_panel) {
  Tile<Rows> tile;
  tile.clear();
  const auto add = [&](int64_t k, const Vec* weights) SHOAL_INLINE {
    tile.each([&](int r, int v, Vec& sum) SHOAL_INLINE {
      sum = fma(splat(strip.x[r * strip.x_stride + k]), weights[v], sum);
    });
  };
  codes.template decode<Tile<Rows>::kVectors / 2>(first_panel, add);
  tile.each([&](int r, int v, Vec sum) SHOAL_INLINE {
    strip.put(r, first_panel + v / 2, v % 2, sum);
  });
}

// One tile of rows decodes in its registers. More share a copy of the panels, decoded once. The
// weights and the order of the sum are the same either way.
template <class Format>
void linear_codes(Pool& pool, const uint32_t* packed, const uint32_t* scales, int64_t group,
                  const float* x, const float* bias, const int32_t* starts, float* out,
                  int64_t rows, int64_t x_width, int64_t inputs, int64_t outputs, int64_t count) {
  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count};
  each_strip(pool, matmul, [&](const Strip& strip) {
    const CodePanels<Format> codes(strip, packed, scales, group);
    if (strip.rows <= kMaxTileRows) {
      return strip.each_tile([&](auto height, int64_t, int panel, int64_t) {
        decoding_tile<Format, height()>(strip, codes, panel);
      });
    }
    float* decoded = scratch(kPairColumns * inputs);
    float* panels[] = {decoded, decoded + kPanelColumns * inputs};
    codes.template decode<2>(0, [&](int64_t k, const Vec* weights) SHOAL_INLINE {
      SHOAL_UNROLL
      for (int v = 0; v < 4; ++v) {
        store(panels[v / 2] + k * kPanelColumns + v % 2 * kLanes, weights[v]);
      }
    });
    strip.each_tile([&](auto height, int64_t row, int panel, int64_t) {
      float_tile<Float32, height()>(strip, panels, row, panel, {0, 0});
    });
  });
}

// Rounds each row to integers of at most 127 in size. A row of `out` has them as pairs of int16,
// and then their scale.
inline void round_rows(Pool& pool, const float* x, float* out, int64_t rows, int64_t width) {
  const int64_t pairs = ceil_div(width, 2);
  pool.run(rows, [&](int64_t row) {
    const float* from = x + row * width;
    float* to = out + row * (pairs + 1);
    Vec sizes = splat(0), poison = splat(0);  // NaN, if any value isn't finite
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec values = load_some(from + i, width - i);
      sizes = max(max(values, -values), sizes), poison += values * splat(0);
    }
    float peak = 1e-30f;
    for (int lane = 0; lane < kLanes; ++lane) peak = std::max<float>(peak, sizes[lane]);
    const float scale = peak / 127;
    for (int64_t i = 0; i < width; i += kLanes) {
      // Adding this rounds to an integer, and leaves it in the low bits.
      const Vec shifted = load_some(from + i, width - i) / splat(scale) + splat(0x1.8p23f);
      const HalfShorts rounded = __builtin_convertvector((Ints)shifted, HalfShorts);
      std::memcpy(to + i / 2, &rounded, 2 * std::min<int64_t>(kLanes, 2 * pairs - i));
    }
    to[pairs] = scale + sum_lanes(poison);
  });
}

template <int Rows>
__attribute__((noinline)) void integer_tile(const Strip& strip, const CodePanels<Int8>& codes,
                                            int64_t row, int first_panel) {
  constexpr int kVectors = Tile<Rows>::kVectors;
  const int64_t pairs = ceil_div(strip.inputs, 2), stride = strip.x_stride;
  const float* x = strip.x + row * stride;
  const uint32_t* panels[] = {codes.words[first_panel], codes.words[1]};
  Tile<Rows> tile;  // its lanes hold int32 until the end
  tile.clear();
  for (int64_t i = 0; i < pairs; ++i) {
    Vec weights[kVectors];
    SHOAL_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      __builtin_prefetch(panels[v / 2] + i * kLanes + kPrefetchLeadBytes / 4, 0, 2);
      const Bits word = load<Bits>(panels[v / 2] + i * kLanes);
      weights[v] = (Vec)((Shorts)(word << 8) >> 8), weights[v + 1] = (Vec)((Shorts)word >> 8);
    }
    tile.each([&](int r, int v, Vec& sum) SHOAL_INLINE {
      const Vec pair = (Vec)(Ints{} + load<int32_t>(x + r * stride + i));
      sum = (Vec)((Ints)sum + (Ints)multiply_pairs(pair, weights[v]));
    });
  }
  tile.each([&](int r, int v, Vec sum) SHOAL_INLINE {
    const int panel = first_panel + v / 2;
    const Vec scale = load(codes.scales[panel] + v % 2 * kLanes) * splat(x[r * stride + pairs]);
    strip.put(row + r, panel, v % 2, __builtin_convertvector((Ints)sum, Vec) * scale);
  });
}

// W8A8, in integers. `x` comes from round_rows, and a column has one scale.
inline void linear_integers(Pool& pool, const uint32_t* packed, const uint32_t* scales,
                            int64_t group, const float* x, const float* bias,
                            const int32_t* starts, float* out, int64_t rows, int64_t x_width,
                            int64_t inputs, int64_t outputs, int64_t count) {
  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count};
  each_strip(pool, matmul, [&](const Strip& strip) {
    const CodePanels<Int8> codes(strip, packed, scales, group);
    strip.each_tile([&](auto height, int64_t row, int panel, int64_t) {
      integer_tile<height()>(strip, codes, row, panel);
    });
  });
}

}  // namespace shoal::SHOAL_ISA
