// The matmul on 16-bit weights, for processors with a matrix unit: AMX, or Arm's i8mm.
//
// Those multiply bytes. So each int16 is split into two signed ones, as 256 * high + low, and a sum
// of products is put together from four. It is the sum that integers.h gets, and so are the bits.
//
// Weights and activations both have each four inputs in the order 0, 2, 1, 3, which splitting gives.
#pragma once

#include "integers.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t kMatrixBandRows = 192;  // since each band splits the weights anew

// The high or the low bytes of a step's two operands.
template <bool IsHigh>
SHOAL_INLINE inline Ints plane_of(Ints first, Ints second) {
  const ShortBits a = (ShortBits)first, b = (ShortBits)second;
  return (Ints)(IsHigh ? (a + 128) >> 8 | ((b + 128) & 0xff00) : (a & 255) | b << 8);
}

// Rewrites a row as runs of kMatrixDepth inputs: a run's high bytes, and then its low ones.
inline void split_row(const float* rounded, int64_t inputs, int8_t* out) {
  constexpr uint64_t kOnes = 0x0001000100010001, kLow = 255 * kOnes;
  for (int64_t k = 0; k < inputs; k += kStepInputs) {
    const uint64_t four = load<uint64_t>(rounded + k / 2);
    const uint64_t planes[] = {((four >> 8 & kLow) + (four >> 7 & kOnes)) & kLow, four & kLow};
    for (int p = 0; p < 2; ++p) {
      const uint32_t quad = planes[p] | planes[p] >> 24;
      std::memcpy(out + (k / kMatrixDepth * 2 + p) * kMatrixDepth + k % kMatrixDepth, &quad, 4);
    }
  }
}

// Likewise one vector of a panel's columns. Each half of a run is as `store_plane` leaves it.
template <class Format>
void split_columns(const char* step, int vector, int64_t inputs, int8_t* out) {
  for (int64_t k = 0; k < inputs; k += 2 * kStepInputs, step += 2 * Format::kStepBytes) {
    Ints operands[4];
    SHOAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      operands[i] = Format{}.decode(step + i / 2 * Format::kStepBytes, i % 2 * 2 + vector);
    }
    const auto [a, b, c, d] = operands;
    int8_t* high = out + (k / kMatrixDepth * 2 * kMatrixDepth + k % kMatrixDepth) * kLanes;
    store_plane(high, plane_of<true>(a, b), plane_of<true>(c, d));
    store_plane(high + kMatrixDepth * kLanes, plane_of<false>(a, b), plane_of<false>(c, d));
  }
}

// As linear_integers, for `inputs` that are a multiple of 64.
template <class Format>
void linear_planes(Pool& pool, const char* packed, const uint32_t* scales, int64_t group,
                   const float* x, const float* bias, const int32_t* starts, float* out,
                   int64_t rows, int64_t x_width, int64_t inputs, int64_t outputs, int64_t count) {
  // An odd number of cache lines, so that a tile's rows don't all fall in one set of the cache.
  const int64_t row_bytes = 2 * inputs + 64, row_step = starts ? 1 : count;
  static thread_local std::vector<float> memory;  // the last tile reads rows beyond the last
  int8_t* const planes =
      reinterpret_cast<int8_t*>(aligned(memory, (rows + kMatrixRows * row_step) * row_bytes / 4));
  each_row(pool, rows, inputs,
           [&](int64_t row) { split_row(x + row * x_width, inputs, planes + row * row_bytes); });

  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count, kMatrixBandRows};
  each_strip(pool, matmul, false, [&](const Strip& strip) {
    const CodePanels<Format> panels(strip, packed, scales, group);
    int8_t* columns = reinterpret_cast<int8_t*>(scratch(2 * inputs * kLanes / 4));
    const int8_t* first_row = planes + (strip.x - x) / x_width * row_bytes;
    const int64_t stride = row_step * row_bytes;
    const MatrixUnit unit;
    for (int v = 0; v < 4; ++v) {
      split_columns<Format>(panels.codes[v / 2], v % 2, inputs, columns);
      for (int64_t row = 0; row < strip.rows; row += kMatrixRows) {
        const int64_t height = std::min<int64_t>(strip.rows - row, kMatrixRows);
        const float* units = strip.x + row * strip.x_stride + units_offset(inputs);
        Vec totals[kMatrixRows] = {};
        for (int64_t k = 0, block = 0; k < inputs; k += kBlockInputs, ++block) {
          Ints sums[kMatrixRows];
          unit.multiply(first_row + row * stride + 2 * k, stride, columns + 2 * k * kLanes,
                        std::min(kBlockInputs, inputs - k), sums);
          const Vec scale = load(panels.scales[v / 2] + block * kPanelColumns + v % 2 * kLanes);
          for (int64_t r = 0; r < height; ++r) {
            const Vec worth = splat(units[r * strip.x_stride + block]);
            totals[r] = fma(to_floats(sums[r]) * scale, worth, totals[r]);
          }
        }
        for (int64_t r = 0; r < height; ++r) strip.put(row + r, v / 2, v % 2, totals[r]);
      }
    }
  });
}

}  // namespace shoal::SHOAL_ISA
