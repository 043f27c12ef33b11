// The matmul on int4 and int8 weights with int8 activations. Each block of inputs is summed exactly,
// and the blocks are added as floats, in order.
//
// A step has one operand of add_quads for each of the panel's vectors. Codes are multiplied as they
// are stored, and their zero point is taken off once for a block.
#pragma once

#include "integers.h"

namespace shoal::SHOAL_ISA {

// A byte's low half belongs to the panel's first vector, and its high half to the second.
template <class ScaleWord>
struct Int4Quads {
  static constexpr int64_t kStepBytes = sizeof(Vec);
  static constexpr int kOffset = 0;
  static constexpr bool kHasZeroPoint = true;
  using Scale = ScaleWord;

  static int64_t place(int64_t column, int64_t k) {
    return (column % kLanes * kStepInputs + k) * 8 + column / kLanes * 4;
  }
  static SHOAL_INLINE Ints decode(const char* step, int vector) {
    return (Ints)(load<Bits>(step) >> 4 * vector & 0x0f0f0f0f);
  }
  static SHOAL_INLINE Vec scale(Bits scales) { return Int4::scale(scales); }
  static SHOAL_INLINE Vec zero(Bits scales) { return to_floats((Ints)(scales & 31)); }
};

// The usual word, from one of 16 bits: 5 of exponent from 2^-24, 7 of fraction, and a zero point.
SHOAL_INLINE inline Bits load_scales(const uint16_t* from) {
  const Bits words = (Bits)load_shorts(from);
  return ((words >> 4 << 16) + ((127 - 24) << 23)) | (words & 15);
}

// Only where there is add_quads: elsewhere products of whole bytes would overflow.
struct Int8Quads {
  static constexpr int64_t kStepBytes = 2 * sizeof(Vec);
  static constexpr int kOffset = kQuadOffset;
  static constexpr bool kHasZeroPoint = false;
  using Scale = uint32_t;

  static int64_t place(int64_t column, int64_t k) { return (column * kStepInputs + k) * 8; }
  static int16_t read(const char* step, int64_t column, int64_t k) {
    return static_cast<int8_t>(step[place(column, k) / 8] - kOffset);
  }
  static SHOAL_INLINE Ints decode(const char* step, int vector) {
    return load<Ints>(step + vector * sizeof(Vec));
  }
  static SHOAL_INLINE Vec scale(Bits scales) { return (Vec)scales; }
};

constexpr int kBlockSteps = ByteBlock::kInputs / kStepInputs;

template <int Rows>
SHOAL_INLINE inline const ByteBlock& block_at(const RowPointers<Rows>& x, int row) {
  return *reinterpret_cast<const ByteBlock*>(x.at[row]);
}

// The sums of one block, where operand(step, vector) gives the weights.
template <class Format, int Rows, int Vectors, class Operand>
SHOAL_INLINE inline void sum_block(Tile<Rows, Ints, Vectors>& tile, const RowPointers<Rows>& x,
                                   Operand operand) {
  SHOAL_UNROLL
  for (int step = 0; step < kBlockSteps; ++step) {
    Ints weights[Vectors];
    SHOAL_UNROLL
    for (int v = 0; v < Vectors; ++v) weights[v] = operand(step, v);
    tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
      const int32_t quad = load<int32_t>(x.at[r] + step);
#ifdef SHOAL_QUAD_OFFSET
      if (step == 0) sum = Ints{} + (Format::kOffset ? block_at(x, r).minus_excess : 0);
      sum = add_quads(sum, quad, weights[v]);
#else
      sum = step ? add_half_quads(sum, quad, weights[v]) : half_quads(quad, weights[v]);
#endif
    });
  }
}

// If the weights have one scale for a whole row and no zero point, it `ScalesOnce`, at the end.
template <class Format, int Rows, bool ScalesOnce>
__attribute__((noinline)) void byte_tile(const Strip& strip, const CodePanels<Format>& panels,
                                         int64_t row, int first_panel, int64_t number) {
  constexpr int kVectors = Tile<Rows>::kVectors;
  constexpr int64_t kBlockBytes = kBlockSteps * Format::kStepBytes;
  const int64_t blocks = strip.inputs / ByteBlock::kInputs;
  const int64_t group_blocks = panels.group / ByteBlock::kInputs;
  RowPointers<Rows> x(strip.x + row * strip.x_stride, strip.x_stride);
  const char* const starts[] = {panels.codes[first_panel], panels.codes[1]};
  const typename Format::Scale* scales[] = {panels.scales[first_panel], panels.scales[1]};
  Prefetch<kBlockBytes, Rows> prefetch(strip, blocks, number);

  Tile<Rows> totals;
  totals.clear();
  for (int64_t block = 0, group_end = group_blocks; block < blocks; x.advance(ByteBlock::kWords)) {
    SHOAL_UNROLL
    for (int p = 0; p < kVectors / 2; ++p) prefetch.from(starts[p]);
    prefetch.advance();
    Tile<Rows, Ints> tile;
    sum_block<Format>(tile, x, [&](int step, int v) SHOAL_INLINE {
      return Format::decode(starts[v / 2] + block * kBlockBytes + step * Format::kStepBytes, v % 2);
    });
    SHOAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Bits words = load_scales(scales[v / 2] + v % 2 * kLanes);
      SHOAL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const ByteBlock& own = block_at(x, r);
        const Vec scale = Format::scale(words);
        Vec& total = totals.sums[r][v];
        if constexpr (Format::kHasZeroPoint) {
          total = fma(Format::zero(words) * scale, splat(own.minus_sum), total);
        }
        const Ints sum = tile.sums[r][v];
        total = ScalesOnce ? fma(to_floats(sum), splat(load<float>(&own.multiplier)), total)
                           : fma(multiply_sums(sum, own.multiplier), scale, total);
      }
    }
    if (++block == group_end && !ScalesOnce) {
      group_end += group_blocks;
      for (auto& each : scales) {
        for (int v = 0; v < 2; ++v, each += kLanes) __builtin_prefetch(each + 8 * kPanelColumns);
      }
    }
  }
  totals.each([&](int r, int v, Vec total) SHOAL_INLINE {
    if (ScalesOnce) total *= (Vec)load_scales(scales[v / 2] + v % 2 * kLanes);
    strip.put(row + r, first_panel + v / 2, v % 2, total * splat(*x.at[r]));
  });
}

// Some blocks of one panel's int4 weights, decoded. They stay in the L1 cache while all rows pass.
struct DecodedBlocks {
  static constexpr int64_t kMost = 16;

  struct {
    Ints operands[kBlockSteps][2];
    Vec scales[2], scaled_zeros[2];
  } blocks[kMost];
  int64_t count;
  const char* ahead;  // the tiles share out the prefetching of the next blocks
  int64_t ahead_step;

  template <class Format>
  void decode(const CodePanels<Format>& panels, int panel, int64_t first, int64_t end,
              int64_t tiles) {
    constexpr int64_t kBlockBytes = kBlockSteps * Format::kStepBytes;
    const int64_t group_blocks = panels.group / ByteBlock::kInputs;
    const char* codes = panels.codes[panel] + first * kBlockBytes;
    count = end - first;
    for (int64_t b = 0; b < count; ++b, codes += kBlockBytes) {
      const auto* scales = panels.scales[panel] + (first + b) / group_blocks * kPanelColumns;
      __builtin_prefetch(scales + kMost * kPanelColumns);
      SHOAL_UNROLL
      for (int v = 0; v < 2; ++v) {
        SHOAL_UNROLL
        for (int step = 0; step < kBlockSteps; ++step) {
          blocks[b].operands[step][v] = Format::decode(codes + step * Format::kStepBytes, v);
        }
        const Bits words = load_scales(scales + v * kLanes);
        blocks[b].scales[v] = Format::scale(words);
        blocks[b].scaled_zeros[v] = Format::zero(words) * Format::scale(words);
      }
    }
    ahead = codes, ahead_step = ceil_div(kMost * kBlockBytes, 2 * count * tiles);
  }
};

// Adds x[Rows] @ weights to totals[Rows, 2], with the arithmetic of byte_tile.
template <class Format, int Rows>
__attribute__((noinline)) void decoded_tile(const float* first_x, int64_t x_stride,
                                            DecodedBlocks& weights, Vec* totals) {
  RowPointers<Rows> x(first_x, x_stride);
  const char* ahead = weights.ahead;
  const int64_t ahead_step = weights.ahead_step;
  for (auto *block = weights.blocks, *end = block + weights.count; block < end; ++block) {
    for (int i = 0; i < 2; ++i, ahead += ahead_step) __builtin_prefetch(ahead, 0, 2);
    Tile<Rows, Ints, 2> tile;
    sum_block<Format>(tile, x, [&](int step, int v) SHOAL_INLINE {
      return block->operands[step][v];
    });
    tile.each([&](int r, int v, Ints sum) SHOAL_INLINE {
      const ByteBlock& own = block_at(x, r);
      const Vec total = fma(block->scaled_zeros[v], splat(own.minus_sum), totals[2 * r + v]);
      totals[2 * r + v] = fma(multiply_sums(sum, own.multiplier), block->scales[v], total);
    });
    x.advance(ByteBlock::kWords);
    asm volatile("" ::: "memory");  // or GCC keeps a second copy of the totals, on the stack
  }
  weights.ahead = ahead;
}

// For several tiles, where the registers are too few to decode beside a full tile's sums.
template <class Format>
void decoded_strip(const Strip& strip, const CodePanels<Format>& panels) {
  const int64_t blocks = strip.inputs / ByteBlock::kInputs;
  const RowTiles<kMaxTileRows> tiles(strip);
  Vec* totals = reinterpret_cast<Vec*>(scratch(strip.rows * kPairColumns));  // [panel, row, vector]
  std::fill_n(totals, 4 * strip.rows, Vec{});
  DecodedBlocks weights;
  for (int64_t first = 0, end; first < blocks; first = end) {
    end = std::min(first + DecodedBlocks::kMost, blocks);
    for (int panel = 0; panel < 2; ++panel) {
      weights.decode(panels, panel, first, end, tiles.count);
      tiles.each([&](auto height, int64_t row) {
        if (end == blocks && panel == 0) strip.prefetch_results(row, row + height());
        const float* x = strip.x + row * strip.x_stride + first * ByteBlock::kWords;
        Vec* own = totals + 2 * (panel * strip.rows + row);
        decoded_tile<Format, height()>(x, strip.x_stride, weights, own);
      });
    }
  }
  for (int64_t row = tiles.first; row < tiles.end; ++row) {
    const Vec unit = splat(strip.x[row * strip.x_stride + blocks * ByteBlock::kWords]);
    SHOAL_UNROLL
    for (int v = 0; v < 4; ++v) {
      strip.put(row, v / 2, v % 2, totals[2 * (v / 2 * strip.rows + row) + v % 2] * unit);
    }
  }
}

// `x` is from round_to_byte_blocks.
template <class Format>
void linear_bytes(Pool& pool, const char* packed, const typename Format::Scale* scales,
                  int64_t group, const float* x, const float* bias, const int32_t* starts,
                  float* out, int64_t rows, int64_t x_width, int64_t inputs, int64_t outputs,
                  int64_t count) {
  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count};
  each_strip(pool, matmul, true, [&](const Strip& strip) {
    const CodePanels<Format> panels(strip, packed, scales, group);
    if constexpr (kRegisters == 16 && Format::kHasZeroPoint) {
      if (strip.end_tile - strip.first_tile > 1) return decoded_strip(strip, panels);
    }
    strip.each_tile([&](auto height, int64_t row, int panel, int64_t number) {
      constexpr auto by_group = byte_tile<Format, height(), false>;
      constexpr auto by_row = byte_tile<Format, height(), !Format::kHasZeroPoint>;
      (group == inputs ? by_row : by_group)(strip, panels, row, panel, number);
    });
  });
}

}  // namespace shoal::SHOAL_ISA
