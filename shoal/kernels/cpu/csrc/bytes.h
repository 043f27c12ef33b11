// The matmul on int4 and int8 weights with int8 activations. Each block of inputs is summed exactly,
// and the blocks are added as floats, in order.
//
// A step has one operand of add_quads for each of the panel's vectors. Codes are multiplied as they
// are stored, and their zero point is taken off once for a block.
#pragma once

#include "integers.h"

namespace shoal::SHOAL_ISA {

// A byte's low half belongs to the panel's first vector, and its high half to the second.
struct Int4Quads {
  static constexpr int64_t kStepBytes = sizeof(Vec);
  static constexpr int kOffset = 0;
  using Scale = uint32_t;

  static int64_t place(int64_t column, int64_t k) {
    return (column % kLanes * kStepInputs + k) * 8 + column / kLanes * 4;
  }
  static SHOAL_INLINE Ints decode(const char* step, int vector) {
    return (Ints)(load<Bits>(step) >> 4 * vector & 0x0f0f0f0f);
  }
  static SHOAL_INLINE Vec scale(Bits scales) { return Int4::scale(scales); }
  static SHOAL_INLINE Vec zero(Bits scales) { return to_floats((Ints)(scales & 31)); }
};

// Only where there is add_quads: elsewhere products of whole bytes would overflow.
struct Int8Quads {
  static constexpr int64_t kStepBytes = 2 * sizeof(Vec);
  static constexpr int kOffset = kQuadOffset;
  using Scale = uint32_t;

  static int64_t place(int64_t column, int64_t k) { return (column * kStepInputs + k) * 8; }
  static int16_t read(const char* step, int64_t column, int64_t k) {
    return static_cast<int8_t>(step[place(column, k) / 8] - kOffset);
  }
  static SHOAL_INLINE Ints decode(const char* step, int vector) {
    return load<Ints>(step + vector * sizeof(Vec));
  }
  static SHOAL_INLINE Vec scale(Bits scales) { return (Vec)scales; }
  static SHOAL_INLINE Vec zero(Bits) { return splat(kOffset); }
};

constexpr int kBlockSteps = ByteBlock::kInputs / kStepInputs;

// The sums of one block, where operand(step, vector) gives the weights.
template <int Rows, class Operand>
SHOAL_INLINE inline void sum_block(Tile<Rows, Ints>& tile, const RowPointers<Rows>& x,
                                   Operand operand) {
  SHOAL_UNROLL
  for (int step = 0; step < kBlockSteps; ++step) {
    Ints weights[Tile<Rows>::kVectors];
    SHOAL_UNROLL
    for (int v = 0; v < Tile<Rows>::kVectors; ++v) weights[v] = operand(step, v);
    tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
      const int32_t quad = load<int32_t>(x.at[r] + step);
#ifdef SHOAL_QUAD_OFFSET
      sum = add_quads(step ? sum : Ints{}, quad, weights[v]);
#else
      sum = step ? add_half_quads(sum, quad, weights[v]) : half_quads(quad, weights[v]);
#endif
    });
  }
}

template <class Format, int Rows>
__attribute__((noinline)) void byte_tile(const Strip& strip, const CodePanels<Format>& panels,
                                         int64_t row, int first_panel, int64_t number) {
  constexpr int kVectors = Tile<Rows>::kVectors;
  constexpr int64_t kBlockBytes = kBlockSteps * Format::kStepBytes;
  const int64_t blocks = strip.inputs / ByteBlock::kInputs;
  const int64_t group_blocks = panels.group / ByteBlock::kInputs;
  RowPointers<Rows> x(strip.x + row * strip.x_stride, strip.x_stride);
  const char* const starts[] = {panels.codes[first_panel], panels.codes[1]};
  const uint32_t* scales[] = {panels.scales[first_panel], panels.scales[1]};
  Prefetch prefetch(kBlockBytes, blocks, number, strip.tiles());

  Tile<Rows> totals;
  totals.clear();
  for (int64_t block = 0, group_end = group_blocks; block < blocks; x.advance(ByteBlock::kWords)) {
    SHOAL_UNROLL
    for (int p = 0; p < kVectors / 2; ++p) prefetch.from<kBlockBytes>(starts[p]);
    prefetch.offset += prefetch.step;
    Tile<Rows, Ints> tile;
    sum_block(tile, x, [&](int step, int v) SHOAL_INLINE {
      return Format::decode(starts[v / 2] + block * kBlockBytes + step * Format::kStepBytes, v % 2);
    });
    SHOAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Bits words = load<Bits>(scales[v / 2] + v % 2 * kLanes);
      const Vec scale = Format::scale(words), zero = Format::zero(words) * scale;
      SHOAL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const ByteBlock& own = *reinterpret_cast<const ByteBlock*>(x.at[r]);
        const Vec total = fma(zero, splat(own.minus_sum), totals.sums[r][v]);
        totals.sums[r][v] = fma(multiply_sums(tile.sums[r][v], own.multiplier), scale, total);
      }
    }
    if (++block == group_end) {
      group_end += group_blocks;
      for (auto& each : scales) {
        for (int v = 0; v < 2; ++v, each += kLanes) __builtin_prefetch(each + 8 * kPanelColumns);
      }
    }
  }
  totals.each([&](int r, int v, Vec total) SHOAL_INLINE {
    strip.put(row + r, first_panel + v / 2, v % 2, total * splat(*x.at[r]));
  });
}

// `x` is from round_to_byte_blocks.
template <class Format>
void linear_bytes(Pool& pool, const char* packed, const uint32_t* scales, int64_t group,
                  const float* x, const float* bias, const int32_t* starts, float* out,
                  int64_t rows, int64_t x_width, int64_t inputs, int64_t outputs, int64_t count) {
  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count};
  each_strip(pool, matmul, true, [&](const Strip& strip) {
    const CodePanels<Format> panels(strip, packed, scales, group);
    strip.each_tile([&](auto height, int64_t row, int panel, int64_t number) {
      byte_tile<Format, height()>(strip, panels, row, panel, number);
    });
  });
}

}  // namespace shoal::SHOAL_ISA
