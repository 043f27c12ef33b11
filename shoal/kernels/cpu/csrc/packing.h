// Copying a checkpoint's rows into panels, a vector of outputs at a time.
//
// The rows become outputs first, first + 1, ... of a weight that began as zeros. They may be part
// of a panel, so formats write by setting bits, and the other outputs' codes come as zeros.
#pragma once

#include "rounding.h"
#include "weights.h"

namespace shoal::SHOAL_ISA {

template <class V>
SHOAL_INLINE inline void set_bits(void* at, V bits) {
  bits |= load<V>(at);
  std::memcpy(at, &bits, sizeof bits);
}

// Calls copy(panel, begin, end), for the outputs of each panel that are among the rows.
template <class Copy>
void each_panel(Pool& pool, int64_t first, int64_t rows, const Copy& copy) {
  const int64_t end = first + rows, first_panel = first / kPanelColumns;
  pool.run(ceil_div(end, kPanelColumns) - first_panel, [&](int64_t task) {
    const int64_t panel = first_panel + task, start = panel * kPanelColumns;
    copy(panel, std::max(start, first), std::min(start + kPanelColumns, end));
  });
}

// Of kLanes vectors.
template <int Bit = 1>
SHOAL_INLINE inline void transpose(Vec* vectors) {
  if constexpr (Bit < kLanes) {
    for (int i = 0; i < kLanes; ++i) {
      if (i & Bit) continue;
      const Vec a = vectors[i], b = vectors[i + Bit];
      vectors[i] = shuffle<merged_place<Bit, 0>>(a, b);
      vectors[i + Bit] = shuffle<merged_place<Bit, Bit>>(a, b);
    }
    transpose<2 * Bit>(vectors);
  }
}

// stage(row, first input, count, to) gives the codes of up to kBlockInputs. Then write(panel, k,
// vector, codes) gets 32 bits of them for each of a vector's outputs, from input k on. Zeros pad the
// inputs to a multiple of `step`.
template <class Code, class Stage, class Write>
void pack_rows(Pool& pool, int64_t first, int64_t rows, int64_t inputs, int64_t step,
               const Stage& stage, const Write& write) {
  constexpr int64_t kInALane = 4 / sizeof(Code);
  each_panel(pool, first, rows, [&](int64_t panel, int64_t begin, int64_t end) {
    for (int64_t block = 0; block < inputs; block += kBlockInputs) {
      const int64_t size = std::min(kBlockInputs, inputs - block), padded = round_up(size, step);
      Code staged[kPanelColumns][kBlockInputs] = {};
      for (int64_t n = begin; n < end; ++n) stage(n - first, block, size, staged[n % kPanelColumns]);
      for (int64_t k = 0; k < padded; k += kInALane * kLanes) {
        for (int v = 0; v < 2; ++v) {
          Vec words[kLanes];
          for (int i = 0; i < kLanes; ++i) words[i] = load(staged[v * kLanes + i] + k);
          transpose(words);
          for (int64_t i = 0; i < kLanes && k + i * kInALane < padded; ++i) {
            write(panel, block + k + i * kInALane, v, (Bits)words[i]);
          }
        }
      }
    }
  });
}

// A `stage` for codes[rows, inputs].
inline auto codes_from(const uint8_t* codes, int64_t inputs, uint8_t offset = 0) {
  return [=](int64_t row, int64_t first, int64_t count, auto* __restrict to) {
    const uint8_t* from = codes + row * inputs + first;
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<uint8_t>(from[i] + offset);
  };
}

// What `write` gets of int16 codes, as an operand of add_pairs.
SHOAL_INLINE inline ShortBits as_pairs(Bits codes) {
  return (ShortBits)load_pairs(reinterpret_cast<const int16_t*>(&codes));
}

// From values[rows, count] to [panels, count, kPanelColumns]. It is for scales, and fp32 weights.
template <class Value>
void pack_values(Pool& pool, const Value* values, Value* packed, int64_t first, int64_t rows,
                 int64_t count) {
  each_panel(pool, first, rows, [&](int64_t panel, int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      Value* to = packed + panel * count * kPanelColumns + n % kPanelColumns;
      for (int64_t i = 0; i < count; ++i) to[i * kPanelColumns] = values[(n - first) * count + i];
    }
  });
}

}  // namespace shoal::SHOAL_ISA
