// The matmul on fp32 weights. A panel is [inputs, kPanelColumns].
#pragma once

#include "prefetch.h"

namespace shoal::SHOAL_ISA {

inline void embed_floats(Pool& pool, const float* packed, const int32_t* ids, float* out,
                         int64_t tokens, int64_t width, int64_t first, int64_t rows, float scale) {
  const auto read = [&](int64_t panel, int64_t column, int64_t k) {
    return packed[(panel * width + k) * kPanelColumns + column];
  };
  embed_rows(pool, ids, out, tokens, width, first, rows, scale, read);
}

template <int Rows>
__attribute__((noinline)) void float_tile(const Strip& strip, const float* const* both, int64_t row,
                                          int first_panel, int64_t number) {
  constexpr int64_t kRowBytes = kPanelColumns * sizeof(float);
  const float* panels[] = {both[first_panel], both[1]};
  Prefetch<kRowBytes, Rows> prefetch(strip, strip.inputs, number);
  Tile<Rows> tile;
  tile.clear();
  const float* x = strip.x + row * strip.x_stride;
  tile.accumulate(x, strip.x_stride, strip.inputs, [&](int64_t k, Vec* weights) SHOAL_INLINE {
    SHOAL_UNROLL
    for (int v = 0; v < Tile<Rows>::kVectors; ++v) {
      if (v % 2 == 0) prefetch.from(panels[v / 2]);
      weights[v] = load(panels[v / 2] + k * kPanelColumns + v % 2 * kLanes);
    }
    prefetch.advance();
  });
  tile.each([&](int r, int v, Vec sum) SHOAL_INLINE {
    strip.put(row + r, first_panel + v / 2, v % 2, sum);
  });
}

inline void multiply_floats(const Strip& strip, const float* const* panels) {
  strip.each_tile([&](auto height, int64_t row, int panel, int64_t number) {
    float_tile<height()>(strip, panels, row, panel, number);
  });
}

inline void linear_floats(Pool& pool, const float* packed, const float* x, const float* bias,
                          const int32_t* starts, float* out, int64_t rows, int64_t x_width,
                          int64_t inputs, int64_t outputs, int64_t count) {
  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count};
  each_strip(pool, matmul, true, [&](const Strip& strip) {
    const float* panels[2];
    for (int p = 0; p < 2; ++p) panels[p] = packed + strip.panels[p] * kPanelColumns * inputs;
    multiply_floats(strip, panels);
  });
}

// out[r, k] = x[r, order[m, k]], where m is the matrix that `starts` gives row r, or else 0.
inline void reorder(Pool& pool, const float* x, const int32_t* order, const int32_t* starts,
                    float* out, int64_t rows, int64_t width, int64_t count) {
  pool.run(rows, [&](int64_t row) {
    const int64_t matrix = starts ? std::upper_bound(starts, starts + count, row) - starts - 1 : 0;
    const int32_t* columns = order + matrix * width;
    for (int64_t k = 0; k < width; ++k) out[row * width + k] = x[row * width + columns[k]];
  });
}

}  // namespace shoal::SHOAL_ISA
