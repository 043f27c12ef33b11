// The matmul on floating-point weights.
#pragma once

#include "strips.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t kPrefetchLeadBytes = 1024;

// With each k a tile prefetches at `offset` bytes into its panel, which then moves on by `step`.
struct Prefetch {
  int64_t offset, step;
};

template <class Format, int Rows, class Stored = typename Format::Stored>
__attribute__((noinline)) void float_tile(const Strip& strip, const Stored* const* both,
                                          int64_t row, int first_panel, Prefetch prefetch) {
  constexpr int kPanels = Tile<Rows>::kVectors / 2;
  const Stored* panels[] = {both[first_panel], both[1]};
  Tile<Rows> tile;
  tile.clear();
  const float* x = strip.x + row * strip.x_stride;
  tile.accumulate(x, strip.x_stride, strip.inputs, [&](int64_t k, Vec* weights) SHOAL_INLINE {
    SHOAL_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      const char* ahead = reinterpret_cast<const char*>(panels[p]) + prefetch.offset;
      for (size_t byte = 0; byte < kPanelColumns * sizeof(Stored); byte += 64) {
        __builtin_prefetch(ahead + byte, 0, 2);
      }
      Format::decode(panels[p] + k * kPanelColumns, weights + 2 * p);
    }
    prefetch.offset += prefetch.step;
  });
  tile.each([&](int r, int v, Vec sum) SHOAL_INLINE {
    strip.put(row + r, first_panel + v / 2, v % 2, sum);
  });
}

template <class Format, class Stored = typename Format::Stored>
void linear(Pool& pool, const Stored* packed, const float* x, const float* bias,
            const int32_t* starts, float* out, int64_t rows, int64_t x_width, int64_t inputs,
            int64_t outputs, int64_t count) {
  constexpr int64_t kRowBytes = kPanelColumns * sizeof(Stored);
  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count};
  each_strip(pool, matmul, [&](const Strip& strip) {
    const Stored* panels[2];
    for (int p = 0; p < 2; ++p) panels[p] = packed + strip.panels[p] * kPanelColumns * inputs;
    const int64_t tiles = ceil_div(strip.rows, kMaxTileRows), step = ceil_div(kRowBytes, tiles);
    strip.each_tile([&](auto height, int64_t row, int panel, int64_t t) {
      // A lone tile waits on memory, and fetches just ahead of itself. Several are bound by
      // arithmetic, and share out the fetching of the next task's panels.
      const int64_t lead = tiles == 1 ? kPrefetchLeadBytes : (kRowBytes + t * step) * inputs;
      float_tile<Format, height()>(strip, panels, row, panel, {lead, step});
    });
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
