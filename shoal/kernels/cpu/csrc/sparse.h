// DeepSeek's sparse attention over caches of rows: selecting some, and attending to those alone.
// Each token is its own work, so its bits depend on no other. Vectors run across its heads.
#pragma once

#include "latent.h"
#include "rows.h"

namespace shoal::SHOAL_ISA {

// out[width, kLatentRows] = queries[heads, width], transposed. The last head fills the rest.
inline void transpose_heads(const float* queries, int64_t heads, int64_t width, float* out) {
  for (int64_t h = 0; h < kLatentRows; ++h) {
    const float* query = queries + std::min(h, heads - 1) * width;
    for (int64_t d = 0; d < width; ++d) out[d * kLatentRows + h] = query[d];
  }
}

// Calls take(i, products[kLatentRows]) for each of `count` rows, which read(i, out) fetches. `keys`
// is room for kMaxTileRows of them.
template <class Read, class Take>
void multiply_rows(const float* transposed, int64_t width, int64_t count, float* keys,
                   const Read& read, const Take& take) {
  const int64_t stride = round_up(width, kLanes);
  for (int64_t first = 0; first < count; first += kMaxTileRows) {
    for (int r = 0; r < kMaxTileRows; ++r) read(std::min(first + r, count - 1), keys + r * stride);
    Tile<kMaxTileRows> tile;
    tile.clear();
    tile.accumulate(keys, stride, width, [&](int64_t d, Vec* b) SHOAL_INLINE {
      SHOAL_UNROLL
      for (int v = 0; v < kLatentRows / kLanes; ++v) {
        b[v] = load(transposed + d * kLatentRows + v * kLanes);
      }
    });
    float sums[kMaxTileRows][kLatentRows];
    tile.each([&](int r, int v, Vec sum) SHOAL_INLINE { store(sums[r] + v * kLanes, sum); });
    for (int r = 0; r < kMaxTileRows && first + r < count; ++r) take(first + r, sums[r]);
  }
}

// out[count] = the places of the highest of `size` scores, ascending. The earliest wins a tie.
inline void keep_best_rows(float* scores, int64_t size, int64_t count, int32_t* out) {
  std::replace_if(scores, scores + size, [](float x) { return std::isnan(x); }, -kInfinity);
  float* ranked = scratch(size);
  std::copy_n(scores, size, ranked);
  std::nth_element(ranked, ranked + size - count, ranked + size);
  const float least = ranked[size - count];
  int64_t ties = std::count(ranked + size - count, ranked + size, least);
  for (int64_t row = 0; row < size; ++row) {
    if (scores[row] > least || (scores[row] == least && ties-- > 0)) *out++ = row;
  }
}

// Scores are held for so many tokens at a time, and a task computes so many of one token's.
constexpr int64_t kSelectingTokens = 32, kScoredRows = 1536;

// `queries` is [tokens, heads, width], `weights` [tokens, heads] and `out` [tokens, count].
inline void select_rows(Pool& pool, const float* queries, const float* weights, Rows<uint16_t> keys,
                        int32_t* out, int64_t heads, int64_t count) {
  const int64_t width = keys.width;
  std::vector<float> scores;
  for (int64_t base = 0; base < keys.tokens(); base += kSelectingTokens) {
    const int64_t tokens = std::min(kSelectingTokens, keys.tokens() - base);
    int64_t most = 0;
    for (int64_t t = 0; t < tokens; ++t) most = std::max(most, keys.seen(base + t));
    const int64_t runs = most > count ? ceil_div(most, kScoredRows) : 0;
    scores.assign(runs ? tokens * most : 0, 0);
    pool.run(tokens * runs, [&](int64_t task) {
      const int64_t token = base + task / runs, first = task % runs * kScoredRows;
      const int64_t rows = std::min(kScoredRows, keys.seen(token) - first);
      if (keys.seen(token) <= count || rows <= 0) return;
      const int32_t* page_ids = keys.page_ids(token);
      float* own = scores.data() + task / runs * most + first;
      float* transposed = scratch(width * kLatentRows + kMaxTileRows * round_up(width, kLanes));
      for (int64_t head = 0; head < heads; head += kLatentRows) {
        const int64_t some = std::min(kLatentRows, heads - head), at = token * heads + head;
        float gains[kLatentRows] = {};
        std::copy_n(weights + at, some, gains);
        transpose_heads(queries + at * width, some, width, transposed);
        const auto read = [&](int64_t i, float* to) { keys.read(page_ids, first + i, to); };
        const auto take = [&](int64_t i, const float* products) {
          Vec sum = splat(0);
          for (int64_t h = 0; h < kLatentRows; h += kLanes) {
            sum = fma(max(splat(0), load(products + h)), load(gains + h), sum);
          }
          own[i] += sum_lanes(sum);
        };
        multiply_rows(transposed, width, rows, transposed + width * kLatentRows, read, take);
      }
    });
    pool.run(tokens, [&](int64_t t) {
      const int64_t seen = keys.seen(base + t);
      int32_t* own = out + (base + t) * count;
      if (seen > count) return keep_best_rows(scores.data() + t * most, seen, count, own);
      for (int64_t i = 0; i < count; ++i) own[i] = i < seen ? i : -1;
    });
  }
}

// As `AttendedRows` in arguments.py. `selected` is [tokens, most] or null, and a `most` of 0 is all.
template <class Code>
struct Attended {
  Rows<Code> cache;
  const int32_t* selected;
  int64_t most;

  int64_t count(int64_t token) const {
    return !cache.codes ? 0 : most ? std::min(most, cache.seen(token)) : cache.seen(token);
  }
  int64_t row(int64_t token, int64_t i) const {
    return selected ? selected[token * most + i] : cache.seen(token) - count(token) + i;
  }
};

constexpr int64_t kMixedRows = 12;  // that are widened at a time, and fit the L1 cache

// mixed[heads, stride] += weights[heads, rows] @ values[rows, stride], in the first `width` columns.
inline void mix_rows(const float* weights, int64_t weights_stride, const float* values, int64_t rows,
                     int64_t heads, int64_t width, int64_t stride, float* mixed) {
  for (int64_t head = 0; head < heads; head += kMaxTileRows) {
    with_constant_rows(std::min<int64_t>(heads - head, kMaxTileRows), [&](auto height) {
      using Sums = Tile<decltype(height)::value>;
      for (int64_t d = 0; d < width; d += Sums::kVectors * kLanes) {
        const auto at = [&](int r, int v) { return mixed + (head + r) * stride + d + v * kLanes; };
        Sums tile;
        tile.each([&](int r, int v, Vec& sum) SHOAL_INLINE { sum = load(at(r, v)); });
        const float* own = weights + head * weights_stride;
        tile.accumulate(own, weights_stride, rows, [&](int64_t row, Vec* b) SHOAL_INLINE {
          const float* from = values + row * stride + d;
          SHOAL_UNROLL
          for (int v = 0; v < Sums::kVectors; ++v) b[v] = load(from + v * kLanes);
        });
        tile.each([&](int r, int v, Vec sum) SHOAL_INLINE { store(at(r, v), sum); });
      }
    });
  }
}

// `queries` is [tokens, heads, width], and `out` [tokens, heads, value_dim]. `sinks` may be null.
template <class Code>
void sparse_attention(Pool& pool, const float* queries, Attended<Code> first, Attended<Code> second,
                      const float* sinks, float* out, int64_t heads, int64_t value_dim, float scale) {
  const int64_t width = first.cache.width, stride = round_up(width, kOverhang);
  const int64_t blocks = ceil_div(heads, kLatentRows);
  pool.run(first.cache.tokens() * blocks, [&](int64_t task) {
    const int64_t token = task / blocks, head = task % blocks * kLatentRows;
    const int64_t some = std::min(kLatentRows, heads - head), at = token * heads + head;
    const int64_t firsts = first.count(token), count = firsts + second.count(token);
    const int32_t* first_pages = first.cache.page_ids(token);
    const int32_t* second_pages = count > firsts ? second.cache.page_ids(token) : nullptr;
    const auto read = [&](int64_t i, float* to) {
      if (i < firsts) first.cache.read(first_pages, first.row(token, i), to);
      else second.cache.read(second_pages, second.row(token, i - firsts), to);
    };
    const int64_t room = count + kLanes;  // so that the heads' scores fall in different cache sets
    float* rows = scratch((kMixedRows + kLatentRows) * stride + some * room);
    float *transposed = rows + kMixedRows * stride, *scores = transposed + kLatentRows * stride;
    transpose_heads(queries + at * width, some, width, transposed);
    multiply_rows(transposed, width, count, rows, read, [&](int64_t i, const float* products) {
      for (int64_t h = 0; h < some; ++h) scores[h * room + i] = products[h];
    });
    float totals[kLatentRows];
    for (int64_t h = 0; h < some; ++h) {
      float* own = scores + h * room;
      const float peak = largest(own, count);
      totals[h] = exponentiate(own, count, peak, scale, own);
      if (sinks) totals[h] += std::exp(sinks[head + h] - peak * scale);
    }
    float* mixed = transposed;
    std::fill_n(mixed, some * stride, 0.f);
    for (int64_t i = 0; i < count; i += kMixedRows) {
      const int64_t run = std::min(kMixedRows, count - i);
      for (int64_t r = 0; r < run; ++r) read(i + r, rows + r * stride);
      mix_rows(scores + i, room, rows, run, some, value_dim, stride, mixed);
    }
    for (int64_t h = 0; h < some; ++h) {
      for (int64_t d = 0; d < value_dim; d += kLanes) {
        const Vec mean = load(mixed + h * stride + d) / splat(totals[h]);
        store_some(out + (at + h) * value_dim + d, value_dim - d, mean);
      }
    }
  });
}

}  // namespace shoal::SHOAL_ISA
