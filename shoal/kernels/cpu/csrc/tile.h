// The register tile under every matrix product, attention's two included.
//
// Vectors run across outputs, never along the sum. Each output is summed in order of k, so its
// bits don't depend on the tile's shape, the batch or the thread.
#pragma once

#include "simd.h"

namespace shoal::SHOAL_ISA {

constexpr int kMaxTileRows = 6, kMaxTileVectors = 4;

// As wide as the registers allow, with room for a row of b and two to work in.
constexpr int widest_tile(int rows) {
  return (rows + 1) * kMaxTileVectors + 2 <= kRegisters ? 4 : 2;
}

template <int Rows, class Sum = Vec, int Vectors = widest_tile(Rows)>
struct Tile {
  static constexpr int kVectors = Vectors;

  Sum sums[Rows][kVectors];

  // Calls visit(row, vector, sum) in row-major order.
  template <class Visit>
  SHOAL_INLINE void each(Visit visit) {
    SHOAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      SHOAL_UNROLL
      for (int v = 0; v < kVectors; ++v) visit(r, v, sums[r][v]);
    }
  }

  SHOAL_INLINE void clear() {
    each([](int, int, Sum& sum) SHOAL_INLINE { sum = Sum{}; });
  }

  // sums += a[Rows, depth] @ b[depth, kVectors * kLanes], where load_row(k, b) fetches b's row k.
  template <class LoadRow>
  SHOAL_INLINE void accumulate(const float* a, int64_t a_stride, int64_t depth, LoadRow load_row) {
    _Pragma("GCC unroll 2")
    for (int64_t k = 0; k < depth; ++k) {
      Vec b[kVectors];
      load_row(k, b);
      each([&](int r, int v, Vec& sum) SHOAL_INLINE {
        sum = fma(splat(a[r * a_stride + k]), b[v], sum);
      });
    }
  }
};

// A pointer into each of a tile's rows. They are hidden from the compiler, which would otherwise
// keep an offset for every row of every unrolled step, and spill them.
template <int Rows>
struct RowPointers {
  const float* at[Rows];

  SHOAL_INLINE RowPointers(const float* first, int64_t stride) {
    SHOAL_UNROLL
    for (int r = 0; r < Rows; ++r) at[r] = first + r * stride;
  }
  SHOAL_INLINE void advance(int64_t words) {
    SHOAL_UNROLL
    for (int r = 0; r < Rows; ++r) asm("" : "=r"(at[r]) : "0"(at[r] + words));
  }
};

// Turns a row count of 1 to kMaxTileRows into a constant: calls use(integral_constant<int, rows>).
template <int Rows = kMaxTileRows, class Use>
inline void with_constant_rows(int64_t rows, Use use) {
  if (rows == Rows) use(std::integral_constant<int, Rows>{});
  else if constexpr (Rows > 1) with_constant_rows<Rows - 1>(rows, use);
}

}  // namespace shoal::SHOAL_ISA
