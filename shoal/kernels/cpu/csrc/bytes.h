// The matmul on int4 and int8 weights with int8 activations. Each block of inputs is summed exactly,
// and the blocks are added as floats, in order.
//
// A step has one operand of add_quads for each of the panel's vectors. Codes are multiplied as they
// are stored, and a block's sum starts from minus what their zero point will add.
#pragma once

#include "integers.h"

namespace shoal::SHOAL_ISA {

// A byte's low half belongs to the panel's first vector, and its high half to the second.
template <class ScaleWord>
struct Int4Quads {
  static constexpr int64_t kStepBytes = sizeof(Vec);
  static constexpr int kOffset = 0;
  static constexpr bool kHasZeroPoint = true, kTakesPowersOfTwo = true;  // as in ByteBlock
  using Code = uint8_t;
  using Scale = ScaleWord;

  static SHOAL_INLINE void write(char* step, int vector, Bits four) {
    set_bits(step, four << 4 * vector);
  }
  static SHOAL_INLINE Ints decode(const char* step, int vector) {
    return (Ints)(load<Bits>(step) >> 4 * vector & 0x0f0f0f0f);
  }
  static SHOAL_INLINE Vec scale(Bits scales) { return Int4::scale(scales); }
  // In both int16 of a lane.
  static SHOAL_INLINE Ints zero(Bits scales) { return (Ints)((scales & 31) | (scales & 31) << 16); }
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
  static constexpr bool kHasZeroPoint = false, kTakesPowersOfTwo = false;
  using Code = uint8_t;
  using Scale = uint32_t;

  static int16_t read(const char* step, int64_t column, int64_t k) {
    return static_cast<int8_t>(step[column * kStepInputs + k] - kOffset);
  }
  static SHOAL_INLINE void write(char* step, int vector, Bits four) {
    set_bits(step + vector * sizeof(Vec), four);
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

// The sums of one block, from start(row, vector), where operand(step, vector) gives weights.
template <int Rows, int Vectors, class Start, class Operand>
SHOAL_INLINE inline void sum_block(Tile<Rows, Ints, Vectors>& tile, const RowPointers<Rows>& x,
                                   Start start, Operand operand) {
  tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE { sum = start(r, v); });
  SHOAL_UNROLL
  for (int step = 0; step < kBlockSteps; ++step) {
    Ints weights[Vectors];
    SHOAL_UNROLL
    for (int v = 0; v < Vectors; ++v) weights[v] = operand(step, v);
    tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
      sum = add_bytes(sum, load<int32_t>(x.at[r] + step), weights[v]);
    });
  }
}

template <class Format, bool ScalesOnce>
SHOAL_INLINE inline Vec add_block(Vec total, Ints sum, const ByteBlock& x, Vec scale) {
  if (ScalesOnce) return fma(to_floats(sum), splat(load<float>(&x.multiplier)), total);
  return fma(multiply_sums<Format::kTakesPowersOfTwo>(sum, x.multiplier), scale, total);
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
  const auto words = [&](int v) SHOAL_INLINE { return load_scales(scales[v / 2] + v % 2 * kLanes); };
  Prefetch<kBlockBytes, Rows> prefetch(strip, blocks, number);

  Tile<Rows> totals;
  totals.clear();
  for (int64_t block = 0, group_end = group_blocks; block < blocks; x.advance(ByteBlock::kWords)) {
    SHOAL_UNROLL
    for (int p = 0; p < kVectors / 2; ++p) prefetch.from(starts[p]);
    prefetch.advance();
    const auto start = [&](int r, int v) SHOAL_INLINE {
      const ByteBlock& own = block_at(x, r);
      if constexpr (!Format::kHasZeroPoint) return Ints{} + own.start;
      else return start_sums(own.multiplier, own.minus_sums, Format::zero(words(v)));
    };
    Tile<Rows, Ints> tile;
    sum_block(tile, x, start, [&](int step, int v) SHOAL_INLINE {
      return Format::decode(starts[v / 2] + block * kBlockBytes + step * Format::kStepBytes, v % 2);
    });
    totals.each([&](int r, int v, Vec& total) SHOAL_INLINE {
      total = add_block<Format, ScalesOnce>(total, tile.sums[r][v], block_at(x, r), Format::scale(words(v)));
    });
    if (++block == group_end && !ScalesOnce) {
      group_end += group_blocks;
      for (auto& each : scales) {
        for (int v = 0; v < 2; ++v, each += kLanes) __builtin_prefetch(each + 8 * kPanelColumns);
      }
    }
  }
  totals.each([&](int r, int v, Vec total) SHOAL_INLINE {
    if (ScalesOnce) total *= (Vec)words(v);
    strip.put(row + r, first_panel + v / 2, v % 2, total * splat(*x.at[r]));
  });
}

// Some blocks of one panel's weights, decoded, with kByteOffset in place of any zero point. They stay
// in the L1 cache while all rows pass.
struct DecodedBlocks {
  static constexpr int64_t kMost = 16, kPrefetchesInABlock = 2;

  struct {
    Ints operands[kBlockSteps][2];
    Vec scales[2];
  } blocks[kMost];
  int64_t count;
  const char* ahead;  // the tiles share out the prefetching of the next blocks
  int64_t ahead_step;

  template <class Format>
  void decode(const CodePanels<Format>& panels, int panel, int64_t first, int64_t end,
              int64_t tiles) {
    typedef uint8_t Bytes __attribute__((vector_size(sizeof(Vec))));
    constexpr int64_t kBlockBytes = kBlockSteps * Format::kStepBytes;
    const int64_t group_blocks = panels.group / ByteBlock::kInputs;
    const char* codes = panels.codes[panel] + first * kBlockBytes;
    count = end - first;
    for (int64_t b = 0; b < count; ++b, codes += kBlockBytes) {
      const auto* scales = panels.scales[panel] + (first + b) / group_blocks * kPanelColumns;
      __builtin_prefetch(scales + kMost * kPanelColumns);
      SHOAL_UNROLL
      for (int v = 0; v < 2; ++v) {
        const Bits words = load_scales(scales + v * kLanes);
        Bytes shift{};
        if constexpr (Format::kHasZeroPoint) {
          shift = kByteOffset - (Bytes)(Format::zero(words) | Format::zero(words) << 8);
        }
        SHOAL_UNROLL
        for (int step = 0; step < kBlockSteps; ++step) {
          const Bytes stored = (Bytes)Format::decode(codes + step * Format::kStepBytes, v);
          blocks[b].operands[step][v] = (Ints)(stored + shift);
        }
        blocks[b].scales[v] = Format::scale(words);
      }
    }
    ahead = codes, ahead_step = ceil_div(kBlockBytes, kPrefetchesInABlock * tiles);
  }
};

// Adds x[Rows] @ weights to totals[Rows, 2], with the arithmetic of byte_tile.
template <class Format, int Rows, bool ScalesOnce>
__attribute__((noinline)) void decoded_tile(const float* first_x, int64_t x_stride,
                                            DecodedBlocks& weights, Vec* totals) {
  constexpr bool kHoldsTotals = 4 * Rows + 4 <= kRegisters;
  RowPointers<Rows> x(first_x, x_stride);
  const char* ahead = weights.ahead;
  const int64_t ahead_step = weights.ahead_step;
  Tile<Rows, Vec, 2> held;
  const auto total = [&](int r, int v) SHOAL_INLINE -> Vec& {
    return kHoldsTotals ? held.sums[r][v] : totals[2 * r + v];
  };
  held.each([&](int r, int v, Vec) SHOAL_INLINE { total(r, v) = totals[2 * r + v]; });
  for (auto *block = weights.blocks, *end = block + weights.count; block < end; ++block) {
    for (int i = 0; i < weights.kPrefetchesInABlock; ++i, ahead += ahead_step) {
      __builtin_prefetch(ahead, 0, 2);
    }
    Tile<Rows, Ints, 2> tile;
    sum_block(
        tile, x, [&](int r, int) SHOAL_INLINE { return Ints{} + block_at(x, r).start; },
        [&](int step, int v) SHOAL_INLINE { return block->operands[step][v]; });
    tile.each([&](int r, int v, Ints sum) SHOAL_INLINE {
      total(r, v) = add_block<Format, ScalesOnce>(total(r, v), sum, block_at(x, r), block->scales[v]);
    });
    x.advance(ByteBlock::kWords);
    // Or GCC keeps a second copy of the totals, on the stack.
    if (!kHoldsTotals) asm volatile("" ::: "memory");
  }
  held.each([&](int r, int v, Vec) SHOAL_INLINE { totals[2 * r + v] = total(r, v); });
  weights.ahead = ahead;
}

template <class Format, bool ScalesOnce>
void decoded_strip(const Strip& strip, const CodePanels<Format>& panels) {
  const int64_t blocks = strip.inputs / ByteBlock::kInputs;
  const RowTiles<kMaxTileRows> tiles(strip);
  Vec* totals = reinterpret_cast<Vec*>(scratch(strip.rows * kPairColumns));  // [panel, row, vector]
  std::fill_n(totals, 4 * strip.rows, Vec{});
  DecodedBlocks weights;
  const auto finish = [&](int64_t row, int panel) {
    const Vec unit = splat(strip.x[row * strip.x_stride + blocks * ByteBlock::kWords]);
    for (int v = 0; v < 2; ++v) {
      const Vec total = totals[2 * (panel * strip.rows + row) + v];
      strip.put(row, panel, v, (ScalesOnce ? total * weights.blocks[0].scales[v] : total) * unit);
    }
  };
  for (int64_t run = 0, runs = ceil_div(blocks, DecodedBlocks::kMost); run < runs; ++run) {
    const int64_t first = blocks * run / runs, end = blocks * (run + 1) / runs;
    for (int panel = 0; panel < 2; ++panel) {
      weights.decode(panels, panel, first, end, tiles.count);
      tiles.each([&](auto height, int64_t row) {
        if (end == blocks && panel == 0) strip.prefetch_results(row, row + height());
        const float* x = strip.x + row * strip.x_stride + first * ByteBlock::kWords;
        Vec* own = totals + 2 * (panel * strip.rows + row);
        decoded_tile<Format, height(), ScalesOnce>(x, strip.x_stride, weights, own);
        for (int r = 0; end == blocks && r < height(); ++r) finish(row + r, panel);
      });
    }
  }
}

// Whether so many tiles repay decoding ahead. With 16 registers int4 has none to decode in, and with
// AVX-512 the narrower tile can keep its totals in registers.
template <class Format>
constexpr bool decodes_ahead(int64_t tiles) {
  if (kRegisters == 16) return Format::kHasZeroPoint && tiles > 1;
  return kLanes == 16 && tiles >= (Format::kHasZeroPoint ? 4 : 8);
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
    if (decodes_ahead<Format>(strip.end_tile - strip.first_tile)) {
      constexpr auto by_group = decoded_strip<Format, false>;
      constexpr auto by_row = decoded_strip<Format, !Format::kHasZeroPoint>;
      return (group == inputs ? by_row : by_group)(strip, panels);
    }
    strip.each_tile([&](auto height, int64_t row, int panel, int64_t number) {
      constexpr auto by_group = byte_tile<Format, height(), false>;
      constexpr auto by_row = byte_tile<Format, height(), !Format::kHasZeroPoint>;
      (group == inputs ? by_row : by_group)(strip, panels, row, panel, number);
    });
  });
}

}  // namespace shoal::SHOAL_ISA
