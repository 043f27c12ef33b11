// out = x @ weight.T + bias, on packed weights.
//
// A task takes one panel from each half of the weight. A thread that works through its tasks then
// reads two long streams, which draws more from memory than one does.
#pragma once

#include "weights.h"

namespace shoal::SHOAL_ISA {

// A band of x's rows stays in the L2 cache while the weights stream past it. It has a least
// height, since each band reads the weights anew.
constexpr int64_t kBandBytes = 256 << 10, kMinBandRows = 48;
constexpr int64_t kPrefetchLeadBytes = 1024;

// With each k a tile prefetches at `offset` bytes into its panel, which then moves on by `step`.
struct Prefetch {
  int64_t offset, step;
};

template <class Format>
struct Product {
  using Stored = typename Format::Stored;
  static constexpr int64_t kPanelRowBytes = kPanelColumns * sizeof(Stored);

  const float* x;  // [rows, inputs]
  const Stored* packed;
  const float* bias;  // [outputs], or null
  float* out;         // [rows, outputs]
  int64_t inputs, outputs;
  int64_t half;  // the first column of the second half

  // Covers the panel at `column` and, if the tile is wide enough, its partner in the second half.
  template <int Rows>
  __attribute__((noinline)) void tile(int64_t row, int64_t column, Prefetch prefetch) const {
    constexpr int kPanels = Tile<Rows>::kVectors / 2;
    const Stored* panels[] = {packed + column * inputs, packed + (column + half) * inputs};
    Tile<Rows> tile;
    tile.clear();
    tile.accumulate(x + row * inputs, inputs, inputs, [&](int64_t k, Vec* weights) SHOAL_INLINE {
      SHOAL_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        const char* ahead = reinterpret_cast<const char*>(panels[p]) + prefetch.offset;
        for (int byte = 0; byte < kPanelRowBytes; byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
        Format::decode(panels[p] + k * kPanelColumns, weights + 2 * p);
      }
      prefetch.offset += prefetch.step;
    });
    tile.each([&](int r, int v, Vec sum) SHOAL_INLINE {
      const int64_t n = column + v / 2 * half + v % 2 * kLanes;
      if (bias) sum += load_some(bias + n, outputs - n);
      store_some(out + (row + r) * outputs + n, outputs - n, sum);
    });
  }

  // `rows` rows from `first`, times the panel at `column` and its partner.
  void panel_pair(int64_t first, int64_t rows, int64_t column) const {
    const int64_t tiles = ceil_div(rows, kMaxTileRows), step = ceil_div(kPanelRowBytes, tiles);
    for (int64_t t = 0; t < tiles; ++t) {
      // A lone tile waits on memory, and fetches just ahead of itself. Several are bound by
      // arithmetic, and share out the fetching of the next task's panels.
      const int64_t lead = tiles == 1 ? kPrefetchLeadBytes : (kPanelRowBytes + t * step) * inputs;
      const int64_t begin = rows * t / tiles, end = rows * (t + 1) / tiles;
      with_constant_rows(end - begin, [&](auto height) {
        tile<height()>(first + begin, column, {lead, step});
        if (Tile<height()>::kVectors == 2) tile<height()>(first + begin, column + half, {lead, step});
      });
    }
  }
};

template <class Format>
void linear(Pool& pool, const float* x, const typename Format::Stored* packed, const float* bias,
            float* out, int64_t rows, int64_t inputs, int64_t outputs) {
  const int64_t pairs = ceil_div(outputs, kPairColumns);
  const int64_t bands = ceil_div(rows, std::max(kBandBytes / (4 * inputs), kMinBandRows));
  const Product<Format> product{x, packed, bias, out, inputs, outputs, pairs * kPanelColumns};
  pool.run(bands * pairs, [&](int64_t task) {
    const int64_t band = task / pairs, first = rows * band / bands;
    product.panel_pair(first, rows * (band + 1) / bands - first, task % pairs * kPanelColumns);
  });
}

}  // namespace shoal::SHOAL_ISA
