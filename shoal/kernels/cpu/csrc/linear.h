// out = x @ weight.T + bias, on packed weights.
#pragma once

#include "weights.h"

namespace shoal::SHOAL_ISA {

// A band of x's rows stays in the L2 cache while the weights stream past it. It has a least
// height, since each band reads the weights anew.
constexpr int64_t kBandBytes = 256 << 10, kMinBandRows = 48;

template <class Format>
struct Product {
  using Stored = typename Format::Stored;

  const float* x;  // [rows, inputs]
  const Stored* packed;
  const float* bias;  // [outputs], or null
  float* out;         // [rows, outputs]
  int64_t inputs, outputs;

  // One tile. With each k it prefetches from `ahead`, which then moves on by `ahead_step` bytes.
  template <int Rows>
  __attribute__((noinline)) void tile(int64_t row, int64_t column, const char* ahead,
                                      int64_t ahead_step) const {
    constexpr int kVectors = Tile<Rows>::kVectors;
    const Stored* panels = packed + column * inputs;
    const int64_t panel_size = inputs * kPanelColumns;
    Tile<Rows> tile;
    tile.clear();
    tile.accumulate(x + row * inputs, inputs, inputs, [&](int64_t k, Vec* weights) SHOAL_INLINE {
      SHOAL_UNROLL
      for (size_t byte = 0; byte < kVectors * kLanes * sizeof(Stored); byte += 64) {
        __builtin_prefetch(ahead + byte, 0, 2);
      }
      ahead += ahead_step;
      SHOAL_UNROLL
      for (int v = 0; v < kVectors; v += 2) {
        Format::decode(panels + v / 2 * panel_size + k * kPanelColumns, weights + v);
      }
    });
    tile.each([&](int r, int v, Vec sum) SHOAL_INLINE {
      const int64_t n = column + v * kLanes;
      if (bias) sum += load_some(bias + n, outputs - n);
      store_some(out + (row + r) * outputs + n, outputs - n, sum);
    });
  }

  // `rows` rows from `first`, times the block at `column`. The tiles share out the prefetching of
  // the next block, so that memory is read evenly while they compute.
  void block(int64_t first, int64_t rows, int64_t column) const {
    const int64_t tiles = ceil_div(rows, kMaxTileRows);
    const char* ahead = reinterpret_cast<const char*>(packed + (column + kBlockColumns) * inputs);
    for (int64_t t = 0; t < tiles; ++t) {
      const int64_t begin = rows * t / tiles, end = rows * (t + 1) / tiles;
      with_constant_rows(end - begin, [&](auto height) {
        constexpr int64_t kColumns = Tile<height()>::kVectors * kLanes;
        const int64_t ahead_step = ceil_div(kColumns * sizeof(Stored), tiles);
        for (int64_t n = 0; n < kBlockColumns; n += kColumns, ahead += ahead_step * inputs) {
          tile<height()>(first + begin, column + n, ahead, ahead_step);
        }
      });
    }
  }
};

template <class Format>
void linear(Pool& pool, const float* x, const typename Format::Stored* packed, const float* bias,
            float* out, int64_t rows, int64_t inputs, int64_t outputs) {
  const Product<Format> product{x, packed, bias, out, inputs, outputs};
  const int64_t bands = ceil_div(rows, std::max(kBandBytes / (4 * inputs), kMinBandRows));
  const int64_t blocks = ceil_div(outputs, kBlockColumns);
  pool.run(bands * blocks, [&](int64_t task) {
    const int64_t band = task / blocks, first = rows * band / bands;
    product.block(first, rows * (band + 1) / bands - first, task % blocks * kBlockColumns);
  });
}

}  // namespace shoal::SHOAL_ISA
