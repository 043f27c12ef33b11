// The matmul on int16 activations, for many rows. A block of weights is decoded once, and stays in
// the L1 cache while all the rows pass. The sums are those of integers.h, and so are the bits.
#pragma once

#include "integers.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t kBlockedBandRows = 256, kStepsInABlock = kBlockInputs / kStepInputs;

// One block of one row of activations.
struct RowBlock {
  int16_t integers[kBlockInputs];
  float unit;
  int32_t term;  // the inner product's own, which depends on the row alone

  template <class Product>
  void round(const float* x, int64_t size) {
    // Not in place: reading them back would wait for our cache lines to arrive.
    int16_t own[kBlockInputs];
    if (size == kBlockInputs) {  // as a constant, which unrolls the loops
      unit = round_block(x, kBlockInputs, kActivationFit, own);
    } else {
      std::fill(own, std::end(own), 0);
      unit = round_block(x, size, kActivationFit, own);
    }
    SHOAL_UNROLL
    for (int64_t k = 0; k < kBlockInputs; k += 2 * kLanes) {
      const Vec pairs = load(own + k);
      std::memcpy(integers + k, &pairs, sizeof pairs);
    }
    term = Product::row_term(own);
  }
};

// Prefetches the weights that follow a block, a little in each step of each pass over that block.
struct NextWeights {
  const char* at[2];
  int64_t step_bytes;

  SHOAL_INLINE void prefetch() {
    SHOAL_UNROLL
    for (const char*& each : at) __builtin_prefetch(each, 0, 2), each += step_bytes;
  }
};

// A step's weights: its first two inputs for each vector of a strip, and then the other two.
using StepOperands = Ints[2][kMaxTileVectors];

// One block of a strip's weights, decoded.
struct ColumnBlock {
  StepOperands operands[kStepsInABlock];
  Ints terms[kMaxTileVectors];  // the inner product's own, which depend on the columns alone
  Vec scales[kMaxTileVectors];
  int64_t steps;
  bool is_first, is_last;
  NextWeights next;

  template <class Product, class Format>
  void decode(const CodePanels<Format>& panels, int64_t block, int64_t inputs, int64_t tiles) {
    const int64_t left = ceil_div(inputs, kStepInputs) - block * kStepsInABlock;
    const int64_t count = steps = std::min(left, kStepsInABlock);
    is_first = block == 0, is_last = count == left;
    const int64_t begin = block * kStepsInABlock * Format::kStepBytes;
    const char* codes[] = {panels.codes[0] + begin, panels.codes[1] + begin};
    constexpr int64_t kLeadBytes = 2 * kStepsInABlock * Format::kStepBytes;
    NextWeights ahead{{codes[0] + kLeadBytes, codes[1] + kLeadBytes},
                      ceil_div(Format::kStepBytes, tiles + 1)};
    const int64_t group = block * kBlockInputs / panels.group;
    Format formats[kMaxTileVectors];
    for (int i = 0; i < kMaxTileVectors; ++i) {
      const uint32_t* own = panels.scales[i / 2] + group * kPanelColumns + i % 2 * kLanes;
      __builtin_prefetch(own + 2 * kPanelColumns);
      formats[i].set(load<Bits>(own)), scales[i] = Format::scale(load<Bits>(own));
    }
    Ints sums[kMaxTileVectors] = {};
    for (int64_t step = 0; step < count; ++step, ahead.prefetch()) {
      SHOAL_UNROLL
      for (int i = 0; i < kMaxTileVectors; ++i) {
        const char* own = codes[i / 2] + step * Format::kStepBytes;
        const Ints u = formats[i].decode(own, i % 2), v = formats[i].decode(own, 2 + i % 2);
        operands[step][0][i] = u, operands[step][1][i] = v;
        sums[i] = Product::add_column_term(sums[i], u, v);
      }
    }
    next = ahead;
    std::copy_n(sums, kMaxTileVectors, terms);
  }
};

// The usual inner product, which has no terms of its own. winograd.h has the other.
struct PlainProduct {
  static constexpr int kTileRows = kMaxTileRows;

  static SHOAL_INLINE int32_t row_term(const int16_t*) { return 0; }
  static SHOAL_INLINE Ints add_column_term(Ints sums, Ints, Ints) { return sums; }

  template <int First, int Rows, int Vectors>
  static SHOAL_INLINE void start(Tile<Rows, Ints, Vectors>& tile, const RowBlock*, const Ints*) {
    tile.clear();
  }

  template <int First, int Rows, int Vectors>
  static SHOAL_INLINE void add_step(Tile<Rows, Ints, Vectors>& tile, const RowBlock* x, int64_t k,
                                    const StepOperands& operands) {
    SHOAL_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      Ints weights[Vectors];
      SHOAL_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] = operands[turn][First + v];
      tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
        sum = add_pairs(sum, load<int32_t>(x[r].integers + k + 2 * turn), weights[v]);
      });
    }
  }
};

// Adds x[Rows] @ columns to totals[Rows, kMaxTileVectors], for some vectors from `First`. The last
// block's go to the strip instead.
template <class Product, int Rows, int First>
SHOAL_INLINE inline void blocked_pass(const Strip& strip, int64_t row, const RowBlock* x,
                                      ColumnBlock& columns, Vec* totals) {
  constexpr int kVectors = widest_tile(Product::kTileRows);
  Tile<Rows, Ints, kVectors> tile;
  Product::template start<First>(tile, x, columns.terms);
  NextWeights ahead = columns.next;
  const char* later_rows = reinterpret_cast<const char*>(x + 2 * Rows);
  for (int64_t step = 0, steps = columns.steps; step < steps; ++step) {
    if (First == 0) ahead.prefetch();
    if (First + kVectors == kMaxTileVectors) {
      __builtin_prefetch(later_rows + step * ceil_div(Rows * sizeof(RowBlock), kStepsInABlock));
    }
    Product::template add_step<First>(tile, x, step * kStepInputs, columns.operands[step]);
  }
  columns.next = ahead;
  const auto total = [&](int r, int v, Ints sum) SHOAL_INLINE {
    const Vec before = columns.is_first ? Vec{} : totals[r * kMaxTileVectors + v];
    return fma(to_floats(sum) * columns.scales[v], splat(x[r].unit), before);
  };
  if (columns.is_last) {
    tile.each([&](int r, int v, Ints sum) SHOAL_INLINE {
      strip.put(row + r, (First + v) / 2, v % 2, total(r, First + v, sum));
    });
  } else {
    tile.each([&](int r, int v, Ints sum) SHOAL_INLINE {
      totals[r * kMaxTileVectors + First + v] = total(r, First + v, sum);
    });
  }
}

template <class Product, int Rows>
__attribute__((noinline)) void blocked_tile(const Strip& strip, int64_t row, const RowBlock* x,
                                            ColumnBlock& columns, Vec* totals) {
  if (columns.is_last) strip.prefetch_results(row, row + Rows);
  blocked_pass<Product, Rows, 0>(strip, row, x, columns, totals);
  if constexpr (widest_tile(Product::kTileRows) == 2) {
    blocked_pass<Product, Rows, 2>(strip, row, x, columns, totals);
  }
}

// `x` is the strip's first row, in [blocks, all_rows].
template <class Product, class Format>
void blocked_strip(const Strip& strip, const CodePanels<Format>& panels, const RowBlock* x,
                   int64_t all_rows) {
  const RowTiles<Product::kTileRows> tiles(strip);
  if (tiles.count == 0) return;
  Vec* totals = reinterpret_cast<Vec*>(scratch(strip.rows * kPairColumns));
  ColumnBlock columns;
  for (int64_t block = 0; block * kBlockInputs < strip.inputs; ++block, x += all_rows) {
    columns.decode<Product>(panels, block, strip.inputs, tiles.count);
    tiles.each([&](auto height, int64_t row) {
      Vec* own = totals + row * kMaxTileVectors;
      blocked_tile<Product, height()>(strip, row, x + row, columns, own);
    });
  }
}

// As linear_integers, but it rounds `x` itself. A `group` is whole blocks, or else the whole row.
template <class Format, class Product = PlainProduct>
void linear_blocked(Pool& pool, const char* packed, const uint32_t* scales, int64_t group,
                    const float* x, const float* bias, const int32_t* starts, float* out,
                    int64_t rows, int64_t x_width, int64_t inputs, int64_t outputs, int64_t count) {
  static thread_local std::vector<float> memory;
  const int64_t bytes = ceil_div(inputs, kBlockInputs) * rows * sizeof(RowBlock);
  auto* const rounded = reinterpret_cast<RowBlock*>(aligned(memory, bytes / sizeof(float)));
  // Each matrix's rows lie together.
  const int64_t step = starts ? 1 : count;
  const auto first_block = [&](int64_t row) {
    return rounded + row % step * (rows / step) + row / step;
  };
  each_row(pool, rows, inputs, [&](int64_t row) {
    RowBlock* block = first_block(row);
    for (int64_t k = 0; k < inputs; k += kBlockInputs, block += rows) {
      for (size_t byte = 0; byte < sizeof(RowBlock); byte += 64) {
        __builtin_prefetch(reinterpret_cast<char*>(block + 2) + byte, 1);
      }
      block->round<Product>(x + row * x_width + k, std::min(kBlockInputs, inputs - k));
    }
  });

  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count, kBlockedBandRows};
  each_strip(pool, matmul, true, [&](const Strip& strip) {
    const CodePanels<Format> panels(strip, packed, scales, group);
    blocked_strip<Product>(strip, panels, first_block((strip.x - x) / x_width), rows);
  });
}

}  // namespace shoal::SHOAL_ISA
