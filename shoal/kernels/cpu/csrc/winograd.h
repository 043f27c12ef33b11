// The matmul on int16 activations, for processors with more vector adders than multipliers.
//
// Winograd's inner product (1968) trades half of the multiplications for additions:
//
//     a * u + b * v = (a + v) * (b + u) - a * b - u * v
//
// Of the last two terms, one belongs to a row and the other to a column, so each is computed only
// once. In integers it is exact: the sums are those of integers.h, and so are the bits.
#pragma once

#include "integers.h"

namespace shoal::SHOAL_ISA {

static_assert(kActivationFit.most_size + kWeightFit.most_size < 32768, "a + v must fit in int16");

// Lower than other tiles, since u and v are both in registers.
constexpr int kWinogradTileRows = kRegisters == 32 ? 5 : 4;
constexpr int kWinogradVectors = Tile<kWinogradTileRows>::kVectors;
constexpr int64_t kWinogradBandRows = 256, kStepsInABlock = kBlockInputs / kStepInputs;

inline Vec add_as_integers(Vec a, Vec b) { return (Vec)((Bits)a + (Bits)b); }

// One block of one row of activations.
struct RowBlock {
  int16_t integers[kBlockInputs];
  float unit;
  int32_t minus_products;  // of a and b

  void round(const float* x, int64_t size) {
    // Not in place: reading them back would wait for our cache lines to arrive.
    int16_t own[kBlockInputs];
    unit = round_block(x, size, kActivationFit, own);
    std::fill(own + round_up(size, kStepInputs), std::end(own), 0);
    Ints twice{};
    SHOAL_UNROLL
    for (int64_t k = 0; k < kBlockInputs; k += 2 * kLanes) {
      const Vec pairs = load(own + k);
      const Vec others = swap_lanes<1>(pairs, std::make_index_sequence<kLanes>{});
      twice = add_pairs(twice, (Ints)pairs, (Ints)others);
      std::memcpy(integers + k, &pairs, sizeof pairs);
    }
    const float sum = fold((Vec)twice, add_as_integers);
    minus_products = load<int32_t>(&sum) / -2;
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

// One block of a strip's weights, decoded. It stays in the L1 cache while all the rows pass.
struct ColumnBlock {
  Ints operands[kStepsInABlock][2][kMaxTileVectors];  // u and v
  Ints products[kMaxTileVectors];                     // of u and v
  Vec scales[kMaxTileVectors];
  int64_t steps;
  bool is_first, is_last;
  NextWeights next;

  template <class Format>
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
        operands[step][0][i] = u, operands[step][1][i] = v, sums[i] = add_pairs(sums[i], u, v);
      }
    }
    next = ahead;
    std::copy_n(sums, kMaxTileVectors, products);
  }
};

// Adds x[Rows] @ columns to totals[Rows, kMaxTileVectors], for some vectors from `First`. The last
// block's go to the strip instead.
template <int Rows, int First>
SHOAL_INLINE inline void winograd_pass(const Strip& strip, int64_t row, const RowBlock* x,
                                       ColumnBlock& columns, Vec* totals) {
  // With VNNI the plain product needs no adder, so half of the rows keep it, and all units are busy.
  constexpr int kAddingRows = kQuadOffset ? (Rows + 1) / 2 : Rows, kVectors = kWinogradVectors;
  Tile<Rows, Ints, kVectors> tile;
  tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
    const Bits minus_products = x[r].minus_products - (Bits)columns.products[First + v];
    sum = r < kAddingRows ? (Ints)minus_products : Ints{};
  });
  NextWeights ahead = columns.next;
  const char* later_rows = reinterpret_cast<const char*>(x + 2 * Rows);
  for (int64_t step = 0, steps = columns.steps; step < steps; ++step) {
    if (First == 0) ahead.prefetch();
    if (First + kVectors == kMaxTileVectors) {
      __builtin_prefetch(later_rows + step * ceil_div(Rows * sizeof(RowBlock), kStepsInABlock));
    }
    Ints u[kVectors], v[kVectors];
    SHOAL_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      u[i] = columns.operands[step][0][First + i], v[i] = columns.operands[step][1][First + i];
    }
    SHOAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const int16_t* four = x[r].integers + step * kStepInputs;
      const Ints a = Ints{} + load<int32_t>(four), b = Ints{} + load<int32_t>(four + 2);
      Ints* sums = tile.sums[r];
      SHOAL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        sums[i] = r < kAddingRows ? add_pairs_of_sums(sums[i], a, v[i], b, u[i])
                                  : add_pairs(add_pairs(sums[i], a, u[i]), b, v[i]);
      }
    }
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

template <int Rows>
__attribute__((noinline)) void winograd_tile(const Strip& strip, int64_t row, const RowBlock* x,
                                             ColumnBlock& columns, Vec* totals) {
  if (columns.is_last) strip.prefetch_results(row, row + Rows);
  winograd_pass<Rows, 0>(strip, row, x, columns, totals);
  if constexpr (kWinogradVectors == 2) winograd_pass<Rows, 2>(strip, row, x, columns, totals);
}

// `x` is the strip's first row, in [blocks, all_rows].
template <class Format>
void winograd_strip(const Strip& strip, const CodePanels<Format>& panels, const RowBlock* x,
                    int64_t all_rows) {
  const RowTiles<kWinogradTileRows> tiles(strip);
  if (tiles.count == 0) return;
  Vec* totals = reinterpret_cast<Vec*>(scratch(strip.rows * kPairColumns));
  ColumnBlock columns;
  for (int64_t block = 0; block * kBlockInputs < strip.inputs; ++block, x += all_rows) {
    columns.decode(panels, block, strip.inputs, tiles.count);
    tiles.each([&](auto height, int64_t row) {
      winograd_tile<height()>(strip, row, x + row, columns, totals + row * kMaxTileVectors);
    });
  }
}

// As linear_integers, but it rounds `x` itself. A `group` is whole blocks, or else the whole row.
template <class Format>
void linear_winograd(Pool& pool, const char* packed, const uint32_t* scales, int64_t group,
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
      block->round(x + row * x_width + k, std::min(kBlockInputs, inputs - k));
    }
  });

  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count, kWinogradBandRows};
  each_strip(pool, matmul, true, [&](const Strip& strip) {
    const CodePanels<Format> panels(strip, packed, scales, group);
    winograd_strip(strip, panels, first_block((strip.x - x) / x_width), rows);
  });
}

}  // namespace shoal::SHOAL_ISA
