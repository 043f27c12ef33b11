// Vector helpers, written once on the primitives that each header in isa/ provides. Of those:
//
// - max and min return their second operand if either is NaN.
// - load_bytes widens an int8 to each lane, and load_shorts a uint16.
// - low_halves has the low 16 bits of each lane of one vector, and then of another.
// - look_up_bytes replaces each byte with that entry of a table of sixteen.
// - multiply_bytes takes the first or second byte of every 16 bits, unsigned from a and signed from
//   b, and gives their products as int16.
// - add_pairs adds to each lane the products of its two int16 weights with the two that are packed
//   in x. A lane's two are neighbours, or with SHOAL_PAIRS_APART half a vector apart.
// - interleave makes two operands of add_pairs, each lane with a value from both of two rows.
// - add_quads is as add_pairs, for four int8. Only a header that defines SHOAL_QUAD_OFFSET has it,
//   and the weights are stored with that offset added.
// - The other headers have add_half_quads, for weights under 16. It sums each half
//   of a lane's four in int16, and join_halves adds the two, times a factor that is packed twice.
// - With SHOAL_HAS_WINOGRAD, add_pairs also takes a vector for x, and there is add_pairs_of_sums.
#pragma once

namespace shoal::SHOAL_ISA {

#define SHOAL_INLINE __attribute__((always_inline))
#define SHOAL_UNROLL _Pragma("GCC unroll 8")

typedef uint32_t Bits __attribute__((vector_size(sizeof(Vec))));
typedef int16_t Shorts __attribute__((vector_size(sizeof(Vec))));
typedef uint16_t ShortBits __attribute__((vector_size(sizeof(Vec))));

constexpr float kInfinity = std::numeric_limits<float>::infinity(), kLog2E = 1.44269504f;
constexpr float kShifter = 0x1.8p23f;  // adding it rounds to an integer, left in the low bits

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class V = Vec>
inline V load(const void* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

// An operand of add_pairs, from each lane's two in turn.
inline Ints load_pairs(const int16_t* from) {
#ifdef SHOAL_PAIRS_APART
  const Shorts x = load<Shorts>(from);
  return (Ints)Shorts{x[0], x[2], x[4], x[6], x[1], x[3], x[5], x[7]};
#else
  return load<Ints>(from);
#endif
}

// Where `interleave` puts a row's value i, if its results are stored one after another. Of each
// eight, the first four go to its first operand, and the others to its second.
constexpr int64_t interleaved_place(int64_t i) {
  const int64_t within = i % (2 * kLanes);
  return i - within + within / 4 % 2 * kLanes + within / 8 * 4 + within % 4;
}

// The end of a row goes through the same vector arithmetic as the rest: these two move only the
// `left` values that remain, if that is less than a vector.
inline Vec load_some(const float* from, int64_t left, float padding = 0) {
  if (left >= kLanes) return load(from);
  Vec x = splat(padding);
  for (int64_t i = 0; i < left; ++i) x[i] = from[i];
  return x;
}

inline void store_some(float* to, int64_t left, Vec x) {
  if (left >= kLanes) return store(to, x);
  for (int64_t i = 0; i < left; ++i) to[i] = x[i];
}

// Lane i is value Place(i) of a and b, laid end to end.
template <int64_t (*Place)(int64_t), size_t... Lane>
SHOAL_INLINE inline Vec shuffle(Vec a, Vec b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Place(Lane)...);
#else
  return __builtin_shuffle(a, b, Bits{static_cast<uint32_t>(Place(Lane))...});
#endif
}

template <int64_t (*Place)(int64_t)>
SHOAL_INLINE inline Vec shuffle(Vec a, Vec b) {
  return shuffle<Place>(a, b, std::make_index_sequence<kLanes>{});
}

template <int Distance>
constexpr int64_t swapped_place(int64_t i) { return i ^ Distance; }

// Exchanges the lanes that are `Distance` apart, in one instruction.
template <int Distance>
SHOAL_INLINE inline Vec swap_lanes(Vec x) { return shuffle<swapped_place<Distance>>(x, x); }

// Combines the two halves of x, and so on down to one value.
template <int Lanes = kLanes, class Combine>
SHOAL_INLINE inline float fold(Vec x, Combine combine) {
  if constexpr (Lanes == 1) return x[0];
  else return fold<Lanes / 2>(combine(x, swap_lanes<Lanes / 2>(x)), combine);
}

// Of a pair of vectors, the first's lanes without the `Bit`, and in between them the second's.
template <int Bit, int Offset>
constexpr int64_t merged_place(int64_t i) { return (i & Bit ? i - Bit + kLanes : i) + Offset; }

// Lane i is fold(vectors[i], combine), in under half the instructions.
template <int Bit = 1, class Combine>
SHOAL_INLINE inline Vec fold_each(const Vec* vectors, Combine combine) {
  if constexpr (Bit == kLanes) {
    return *vectors;
  } else {
    const Vec a = fold_each<2 * Bit>(vectors, combine);
    const Vec b = fold_each<2 * Bit>(vectors + Bit, combine);
    return combine(shuffle<merged_place<Bit, 0>>(a, b), shuffle<merged_place<Bit, Bit>>(a, b));
  }
}

inline Vec add(Vec a, Vec b) { return a + b; }
inline float sum_lanes(Vec x) { return fold(x, add); }
inline Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

// NaNs are passed over.
inline float largest(const float* row, int64_t size) {
  Vec best = splat(-kInfinity), other = best;
  int64_t i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) {
    best = max(load(row + i), best), other = max(load(row + i + kLanes), other);
  }
  for (; i < size; i += kLanes) best = max(load_some(row + i, size - i, -kInfinity), best);
  return fold(max(best, other), max);
}

// The largest magnitude, but at least a tiny one. It is NaN if a value isn't finite.
inline float largest_size(const float* row, int64_t size) {
  Vec sizes = splat(1e-30f), poison = splat(0);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec values = load_some(row + i, size - i);
    sizes = max(max(values, -values), sizes), poison += values * splat(0);
  }
  return fold(sizes, max) + sum_lanes(poison);
}

inline float sum_of_squares(const float* row, int64_t size) {
  Vec squares = splat(0);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec x = load_some(row + i, size - i);
    squares = fma(x, x, squares);
  }
  return sum_lanes(squares);
}

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. Exactly 1 at 0, and exactly 0 below -87.
inline Vec exp_nonpositive(Vec x) {
  const Vec shifted = fma(x, splat(kLog2E), splat(kShifter));
  const Vec n = shifted - kShifter;
  // ln(2) in two parts, the first so short that n times it is exact.
  const Vec r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), x));
  Vec series = splat(1.f / 720);
  SHOAL_UNROLL
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = fma(series, r, splat(term));
  }
  const Vec power_of_two = (Vec)(((Bits)shifted + 127) << 23);
  return x < splat(-87) ? splat(0) : series * power_of_two;
}

// Writes e^((row - peak) * scale) to `out`, and returns its sum. Entries of minus infinity at the
// end of a row add zeros, so they leave the sum's bits as they are.
inline float exponentiate(const float* row, int64_t size, float peak, float scale, float* out) {
  Vec sum = splat(0);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec x = load_some(row + i, size - i, -kInfinity);
    const Vec weight = exp_nonpositive((x - splat(peak)) * splat(scale));
    store_some(out + i, size - i, weight);
    sum += weight;
  }
  return sum_lanes(sum);
}

// A view of [tokens, heads, width], whose last axis is contiguous.
struct Strided {
  float* data;
  int64_t token_stride, head_stride;

  float* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
};

// Calls task(row) for each row of `width` values. Claiming a task costs as much as a short row, so
// each has several.
template <class Task>
void each_row(Pool& pool, int64_t rows, int64_t width, const Task& task) {
  const int64_t share = ceil_div(4096, width + 1);
  pool.run(ceil_div(rows, share), [&](int64_t index) {
    for (int64_t row = index * share; row < std::min(rows, (index + 1) * share); ++row) task(row);
  });
}

// Room for so many floats within `memory`, on a cache line.
inline float* aligned(std::vector<float>& memory, int64_t floats) {
  if (static_cast<int64_t>(memory.size()) < floats + 16) memory.resize(2 * floats + 16);
  return reinterpret_cast<float*>(round_up(reinterpret_cast<int64_t>(memory.data()), 64));
}

// The calling thread's working memory. Valid until its next call.
inline float* scratch(int64_t floats) {
  static thread_local std::vector<float> memory;
  return aligned(memory, floats);
}

}  // namespace shoal::SHOAL_ISA
