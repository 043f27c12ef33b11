// Rounding activations to integers, which multiply up to four times as fast as floats.
//
// A rounded row is its integers, padded with zeros to a whole step and given the room of int16.
// Then comes a float for each block: the worth of 1. W8A8's row is one block, and after its float
// is what the weights' offset will add to a sum.
#pragma once

#include "simd.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t kStepInputs = 4, kBlockInputs = 128;

// In words of 32 bits: where a rounded row's floats begin, and its whole width.
constexpr int64_t units_offset(int64_t inputs) { return round_up(inputs, kStepInputs) / 2; }
constexpr int64_t rounded_width(int64_t inputs) {
  return units_offset(inputs) + ceil_div(inputs, kBlockInputs) + 1;
}

// A block is multiplied by the largest factor that lets it fit, and then rounded.
struct Fit {
  // Of its integers. A sum of products is at most the product of the two L2 norms, so their limits
  // keep it within int32, with a margin for the rounding.
  float most_size, most_norm;
  // The factor keeps only these bits, so that a value with few digits stays exact.
  uint32_t factor_bits;
};
constexpr float kMostInt16 = 16383;  // so that winograd.h can add a weight to an activation
constexpr Fit kWeightFit{kMostInt16, 65500, 0x7f800000};
constexpr Fit kActivationFit{kMostInt16, 32760, 0x7ff00000};

// The `left` values that remain of a row, if that is less than a vector, and zeros to a whole step.
template <class Integer>
SHOAL_INLINE inline void write_rounded(Vec x, int64_t left, Integer* out) {
  typedef int16_t Halved __attribute__((vector_size(kLanes * 2)));
  typedef Integer Integers __attribute__((vector_size(kLanes * sizeof(Integer))));
  // In two steps, since GCC narrows well only by half.
  const Halved halved = __builtin_convertvector((Ints)(x + kShifter), Halved);
  const Integers rounded = __builtin_convertvector(halved, Integers);
  if (left >= kLanes) std::memcpy(out, &rounded, sizeof rounded);
  else std::memcpy(out, &rounded, round_up(left, kStepInputs) * sizeof(Integer));
}

// Two whole vectors at once. A load of the result needn't then wait for two stores to be joined.
SHOAL_INLINE inline void write_rounded(Vec first, Vec second, int16_t* out) {
  const Ints both = low_halves((Ints)(first + kShifter), (Ints)(second + kShifter));
  std::memcpy(out, &both, sizeof both);
}

// Returns the worth of 1, which is NaN if a value isn't finite.
SHOAL_INLINE inline float round_block(const float* x, int64_t size, Fit fit, int16_t* out) {
  Vec squares = splat(0), sizes = splat(0);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec values = load_some(x + i, size - i);
    squares = fma(values, values, squares), sizes = max(max(values, -values), sizes);
  }
  const float norm = __builtin_sqrtf(sum_lanes(squares));
  // Beyond the last, the squares would have vanished.
  const float most = std::min({fit.most_size / fold(sizes, max), fit.most_norm / norm, 0x1p60f});
  const uint32_t bits = load<uint32_t>(&most) & fit.factor_bits;
  const float factor = load<float>(&bits);
  int64_t i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
    write_rounded(load(x + i) * factor, load(x + i + kLanes) * factor, out + i);
  }
  for (; i < size; i += kLanes) {
    write_rounded(load_some(x + i, size - i) * factor, size - i, out + i);
  }
  return 1 / factor + norm * 0;
}

// The first `inputs` columns of x[rows, x_width].
inline void round_to_int16(Pool& pool, const float* x, float* out, int64_t rows, int64_t x_width,
                           int64_t inputs) {
  each_row(pool, rows, inputs, [&](int64_t row) {
    float* to = out + row * rounded_width(inputs);
    for (int64_t k = 0; k < inputs; k += kBlockInputs) {
      const int64_t size = std::min(kBlockInputs, inputs - k);
      int16_t* integers = reinterpret_cast<int16_t*>(to) + k;
      const float unit = round_block(x + row * x_width + k, size, kActivationFit, integers);
      to[units_offset(inputs) + k / kBlockInputs] = unit;
    }
  });
}

#ifdef SHOAL_QUAD_OFFSET
using NarrowActivation = int8_t;
constexpr int32_t kQuadOffset = SHOAL_QUAD_OFFSET;
#else
using NarrowActivation = int16_t;
constexpr int32_t kQuadOffset = 0;
#endif

// For W8A8: to integers of at most 127 in size.
inline void round_to_int8(Pool& pool, const float* x, float* out, int64_t rows, int64_t x_width,
                          int64_t inputs) {
  each_row(pool, rows, inputs, [&](int64_t row) {
    const float* from = x + row * x_width;
    float* to = out + row * rounded_width(inputs);
    const float unit = largest_size(from, inputs) / 127;
    auto* integers = reinterpret_cast<NarrowActivation*>(to);
    for (int64_t i = 0; i < inputs; i += kLanes) {
      write_rounded(load_some(from + i, inputs - i) / splat(unit), inputs - i, integers + i);
    }
    int32_t excess = 0;
    for (int64_t i = 0; kQuadOffset && i < inputs; ++i) excess += kQuadOffset * integers[i];
    to[units_offset(inputs)] = unit;
    std::memcpy(to + units_offset(inputs) + 1, &excess, sizeof excess);
  });
}

// Activations in int8, for int4 and int8 weights. A value is its integer, times its block's
// multiplier, times its row's unit. A multiplier is a whole number, since without add_quads the
// instruction that widens a sum then applies it for free.
//
// For int4 it is a power of two, which costs half a bit of precision. With add_quads a sum then
// starts from the bits of the float kShifter * multiplier, whose last place is worth the multiplier.
// A sum is under 2^22 in size, so subtracting that float converts and multiplies it at once.
struct ByteBlock {
  static constexpr int64_t kInputs = 32, kWords = kInputs / 4 + 3;

  int8_t integers[kInputs];  // at most 127 in size
  int32_t multiplier;        // from `pack_multiplier`
  int32_t minus_sums;        // two int16: of each four's first two integers, and of its last two
  int32_t start;             // of a sum, if the weights have an offset of kByteOffset
};

// kByteOffset is added to decoded weights, since x86 takes them unsigned. A block's sum starts from
// start_sums, which has each column's offset in both int16 of a lane, and goes on by add_bytes.
#ifdef SHOAL_QUAD_OFFSET
constexpr int kByteOffset = kQuadOffset;

inline Ints start_sums(int32_t packed, int32_t minus_sums, Ints offsets) {
  return add_pairs(Ints{} + packed, minus_sums, load_pairs(reinterpret_cast<int16_t*>(&offsets)));
}
inline Ints add_bytes(Ints sums, int32_t x, Ints weights) { return add_quads(sums, x, weights); }

template <bool IsPowerOfTwo>
inline int32_t pack_multiplier(float whole) {
  const float packed = IsPowerOfTwo ? whole * kShifter : whole;
  return load<int32_t>(&packed);
}
template <bool IsPowerOfTwo>
inline Vec multiply_sums(Ints sums, int32_t packed) {
  const Vec multiplier = splat(load<float>(&packed));
  return IsPowerOfTwo ? (Vec)sums - multiplier : to_floats(sums) * multiplier;
}
#else
constexpr int kByteOffset = 16;

inline Ints start_sums(int32_t, int32_t minus_sums, Ints offsets) {
  return (Ints)((ShortBits)(Ints{} + minus_sums) * (ShortBits)offsets);
}
inline Ints add_bytes(Ints sums, int32_t x, Ints weights) { return add_half_quads(sums, x, weights); }

template <bool>
inline int32_t pack_multiplier(float whole) { return static_cast<int32_t>(whole) * 0x10001; }
template <bool>
inline Vec multiply_sums(Ints sums, int32_t packed) { return to_floats(join_halves(sums, packed)); }
#endif

// Lane 0 gets the sum of the first two in each four lanes, and lane 2 that of the last two.
template <int Distance = kLanes / 2>
SHOAL_INLINE inline Vec sum_halves(Vec x) {
  if constexpr (Distance != 2) x += swap_lanes<Distance>(x);
  if constexpr (Distance > 1) x = sum_halves<Distance / 2>(x);
  return x;
}

// A row is its blocks, and then its unit, which is NaN if a value isn't finite. It is first
// multiplied by any scales[inputs].
template <bool InPowersOfTwo>
void round_to_byte_blocks(Pool& pool, const float* x, const float* scales, float* out,
                          int64_t rows, int64_t x_width, int64_t inputs) {
  constexpr float kMostMultiplier = InPowersOfTwo ? 16384 : 32767;
  const int64_t blocks = inputs / ByteBlock::kInputs, words = blocks * ByteBlock::kWords;
  each_row(pool, rows, inputs, [&](int64_t row) {
    const auto read = [from = x + row * x_width, scales](int64_t k) SHOAL_INLINE {
      return scales ? load(from + k) * load(scales + k) : load(from + k);
    };
    // In three passes, so that no block waits for its own multiplier.
    float *multipliers = scratch(2 * (blocks + kLanes)), *factors = multipliers + blocks + kLanes;
    Vec poison = splat(0);
    for (int64_t b = 0; b < blocks; ++b) {
      Vec sizes = splat(1e-30f), zeros = splat(0);
      SHOAL_UNROLL
      for (int64_t i = 0; i < ByteBlock::kInputs; i += kLanes) {
        const Vec values = read(b * ByteBlock::kInputs + i);
        sizes = max(max(values, -values), sizes), zeros = fma(values, splat(0), zeros);
      }
      multipliers[b] = fold(sizes, max), poison += zeros;
    }
    const float most = largest(multipliers, blocks) + sum_lanes(poison);
    const Vec to_multiplier = splat(kMostMultiplier / most);
    for (int64_t b = 0; b < blocks; b += kLanes) {
      const Vec least = load(multipliers + b) * to_multiplier, near = least + kShifter - kShifter;
      const Vec above = InPowersOfTwo ? (Vec)(((Bits)least + 0x7fffff) & 0x7f800000)
                                      : (near < least ? near + 1 : near);
      const Vec whole = min(max(above, splat(1)), splat(kMostMultiplier));
      store(multipliers + b, whole), store(factors + b, to_multiplier / whole * 127);
    }
    auto* block = reinterpret_cast<ByteBlock*>(out + row * (words + 1));
    for (int64_t b = 0; b < blocks; ++b, ++block) {
      Vec negated = splat(0);
      SHOAL_UNROLL
      for (int64_t i = 0; i < ByteBlock::kInputs; i += kLanes) {
        const Vec levels = read(b * ByteBlock::kInputs + i) * factors[b];
        write_rounded(levels, kLanes, block->integers + i);
        negated += kShifter - (levels + kShifter);
      }
      const Ints halves = __builtin_convertvector(sum_halves(negated), Ints);
      block->multiplier = pack_multiplier<InPowersOfTwo>(multipliers[b]);
      block->minus_sums = (halves[0] & 0xffff) | static_cast<uint32_t>(halves[2]) << 16;
      const int32_t first = InPowersOfTwo ? block->multiplier : 0;
      block->start = start_sums(first, block->minus_sums, Ints{} + kByteOffset * 0x10001)[0];
    }
    out[row * (words + 1) + words] = most / (127 * kMostMultiplier);
  });
}

}  // namespace shoal::SHOAL_ISA
