// The inner product of blocked.h, for processors with more vector adders than multipliers.
//
// Winograd's inner product (1968) trades half of the multiplications for additions:
//
//     a * u + b * v = (a + v) * (b + u) - a * b - u * v
//
// Of the last two terms, one belongs to a row and the other to a column, so each is computed only
// once. In integers it is exact.
#pragma once

#include "blocked.h"

namespace shoal::SHOAL_ISA {

static_assert(kActivationFit.most_size + kWeightFit.most_size < 32768, "a + v must fit in int16");

inline Vec add_as_integers(Vec a, Vec b) { return (Vec)((Bits)a + (Bits)b); }

struct WinogradProduct {
  // Lower than other tiles, since u and v are both in registers.
  static constexpr int kTileRows = kRegisters == 32 ? 5 : 4;

  // With VNNI the plain product needs no adder, so half of the rows keep it, and all units are busy.
  static constexpr int adding_rows(int rows) { return kQuadOffset ? (rows + 1) / 2 : rows; }

  // Minus the sum of a * b.
  static SHOAL_INLINE int32_t row_term(const int16_t* block) {
    Ints twice{};
    SHOAL_UNROLL
    for (int64_t k = 0; k < kBlockInputs; k += 2 * kLanes) {
      const Vec pairs = load(block + k);
      const Vec others = swap_lanes<1>(pairs);
      twice = add_pairs(twice, (Ints)pairs, (Ints)others);
    }
    const float sum = fold((Vec)twice, add_as_integers);
    return load<int32_t>(&sum) / -2;
  }

  static SHOAL_INLINE Ints add_column_term(Ints sums, Ints u, Ints v) {
    return add_pairs(sums, u, v);
  }

  template <int First, int Rows, int Vectors>
  static SHOAL_INLINE void start(Tile<Rows, Ints, Vectors>& tile, const RowBlock* x,
                                 const Ints* column_terms) {
    tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
      sum = r < adding_rows(Rows) ? (Ints)(x[r].term - (Bits)column_terms[First + v]) : Ints{};
    });
  }

  template <int First, int Rows, int Vectors>
  static SHOAL_INLINE void add_step(Tile<Rows, Ints, Vectors>& tile, const RowBlock* x, int64_t k,
                                    const StepOperands& operands) {
    Ints u[Vectors], v[Vectors];
    SHOAL_UNROLL
    for (int i = 0; i < Vectors; ++i) u[i] = operands[0][First + i], v[i] = operands[1][First + i];
    SHOAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const int16_t* four = x[r].integers + k;
      const Ints a = Ints{} + load<int32_t>(four), b = Ints{} + load<int32_t>(four + 2);
      Ints* sums = tile.sums[r];
      SHOAL_UNROLL
      for (int i = 0; i < Vectors; ++i) {
        sums[i] = r < adding_rows(Rows) ? add_pairs_of_sums(sums[i], a, v[i], b, u[i])
                                        : add_pairs(add_pairs(sums[i], a, u[i]), b, v[i]);
      }
    }
  }
};

}  // namespace shoal::SHOAL_ISA
