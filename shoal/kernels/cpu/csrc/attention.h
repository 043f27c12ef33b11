// Causal attention over pages. Prefill and decode are the same code: a row is one query head of
// one token, and its result depends on no other row.
#pragma once

#include "cache.h"
#include "tile.h"

namespace shoal::SHOAL_ISA {

// Rows of one sequence that read the same KV head, numbered token by token over the `group_size`
// query heads from `first_head`.
struct RowGroup {
  int32_t sequence, first_head, group_size, first_row, rows;
};

// One KV head of one sequence, from `first_page` up to position `length`.
struct Context {
  const Pages& pages;
  const int32_t* page_ids;
  int64_t head, first_page, length;

  // scores[Rows, length] = queries[Rows, head_dim] @ keys. A vector that overhangs its page leaves
  // rubbish, which the next vector's store covers, or which lies past `length`.
  template <int Rows>
  void score(const float* queries, float* scores, int64_t scores_stride) const {
    constexpr int kVectors = Tile<Rows>::kVectors;
    const int64_t page_size = pages.page_size, last_page = (length - 1) / page_size;
    for (int64_t page = first_page, place = 0; page * page_size + place < length;) {
      const uint16_t *keys[kVectors], *ahead[kVectors];
      int64_t starts[kVectors];
      SHOAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        keys[v] = pages.keys(page_ids[std::min(page, last_page)], head) + place;
        ahead[v] = pages.keys(page_ids[std::min(page + kPagesAhead, last_page)], head) + place;
        starts[v] = page * page_size + place;
        if ((place += kLanes) >= page_size) place = 0, ++page;
      }
      Tile<Rows> tile;
      tile.clear();
      tile.accumulate(queries, pages.head_dim, pages.head_dim, [&](int64_t d, Vec* b) SHOAL_INLINE {
        SHOAL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (v * kLanes % 16 == 0) __builtin_prefetch(ahead[v] + d * page_size);
          b[v] = load_half(keys[v] + d * page_size);
        }
      });
      tile.each([&](int r, int v, Vec sum) SHOAL_INLINE {
        store(scores + r * scores_stride + starts[v], sum);
      });
    }
  }

  // mixed[Rows, width] += weights[Rows, length] @ values, in runs of pages that fit the L1 cache.
  template <int Rows>
  void mix(const float* weights, int64_t weights_stride, int64_t width, float* mixed,
           int64_t mixed_stride) const {
    constexpr int kVectors = Tile<Rows>::kVectors;
    const int64_t page_size = pages.page_size, head_dim = pages.head_dim;
    const int64_t last_page = (length - 1) / page_size, run = ceil_div(8192, page_size * head_dim);
    for (int64_t first = first_page; first <= last_page; first += run) {
      for (int64_t d = 0; d < width; d += kVectors * kLanes) {
        const auto at = [&](int r, int v) { return mixed + r * mixed_stride + d + v * kLanes; };
        Tile<Rows> tile;
        tile.each([&](int r, int v, Vec& sum) SHOAL_INLINE { sum = load(at(r, v)); });
        for (int64_t page = first; page < first + run && page <= last_page; ++page) {
          const uint16_t* values = pages.values(page_ids[page], head) + d;
          const int64_t later = page_ids[std::min(page + kPagesAhead, last_page)];
          const uint16_t* ahead = pages.values(later, head) + d;
          const int64_t start = page * page_size, depth = std::min(page_size, length - start);
          const float* own = weights + start;
          tile.accumulate(own, weights_stride, depth, [&](int64_t p, Vec* b) SHOAL_INLINE {
            SHOAL_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              if (v * kLanes % 32 == 0) __builtin_prefetch(ahead + p * head_dim + v * kLanes);
              b[v] = load_half(values + p * head_dim + v * kLanes);
            }
          });
        }
        tile.each([&](int r, int v, Vec sum) SHOAL_INLINE { store(at(r, v), sum); });
      }
    }
  }

  // Pages are scattered, which defeats the hardware's own prefetching.
  static constexpr int64_t kPagesAhead = 2;
};

constexpr int64_t kOverhang = kMaxTileVectors * kLanes;

// Rows of scores. Row r sees the positions from starts[r] up to ends[r], and its result belongs at
// offsets[r].
struct Scored {
  float* scores;
  int64_t stride;
  const int64_t *starts, *ends, *offsets;
};

// The first `width` dimensions of the values, weighted by the softmax of the scores. `mixed` is
// room to work in.
template <int Rows>
void average(const Context& context, const Scored& rows, float scale, int64_t width, float* mixed,
             float* out) {
  // Whole vectors at absolute positions, so that a position's lane in the sum never varies.
  const int64_t low = context.first_page * context.pages.page_size / kLanes * kLanes;
  const int64_t high = round_up(context.length, kLanes), span = high - low;
  float totals[Rows];
  for (int r = 0; r < Rows; ++r) {
    float* row = rows.scores + r * rows.stride;
    std::fill(row + low, row + rows.starts[r], -kInfinity);
    std::fill(row + rows.ends[r], row + high, -kInfinity);
    totals[r] = exponentiate(row + low, span, largest(row + low, span), scale, row + low);
  }

  const int64_t stride = round_up(width, kOverhang);
  std::fill_n(mixed, Rows * stride, 0.f);
  context.mix<Rows>(rows.scores, rows.stride, width, mixed, stride);
  for (int r = 0; r < Rows; ++r) {
    for (int64_t d = 0; d < width; d += kLanes) {
      const Vec mean = load(mixed + r * stride + d) / splat(totals[r]);
      store_some(out + rows.offsets[r] + d, width - d, mean);
    }
  }
}

// A row's query lies at the same offset as its result.
template <int Rows>
void attend(const Context& context, const float* queries, const int64_t* offsets,
            const int64_t* starts, const int64_t* ends, float scale, float* out) {
  const int64_t head_dim = context.pages.head_dim, mixed_stride = round_up(head_dim, kOverhang);
  const int64_t stride = round_up(context.length, kLanes) + kOverhang;
  float* mixed = scratch(Rows * (mixed_stride + stride + head_dim));
  float *scores = mixed + Rows * mixed_stride, *gathered = scores + Rows * stride;
  for (int r = 0; r < Rows; ++r) {
    std::copy_n(queries + offsets[r], head_dim, gathered + r * head_dim);
  }
  context.score<Rows>(gathered, scores, stride);
  average<Rows>(context, {scores, stride, starts, ends, offsets}, scale, head_dim, mixed, out);
}

inline std::vector<RowGroup> group_rows(const int32_t* query_starts, int32_t sequences,
                                        const int32_t* kv_head_of, int32_t heads) {
  std::vector<RowGroup> groups;
  for (int32_t s = 0; s < sequences; ++s) {
    for (int32_t head = 0, size; head < heads; head += size) {
      for (size = 1; head + size < heads && kv_head_of[head + size] == kv_head_of[head];) ++size;
      const int32_t rows = (query_starts[s + 1] - query_starts[s]) * size;
      for (int32_t row = 0; row < rows; row += kMaxTileRows) {
        groups.push_back({s, head, size, row, std::min(rows - row, int32_t{kMaxTileRows})});
      }
    }
  }
  return groups;
}

// `queries` and `out` are [tokens, heads, head_dim], and `page_table` [sequences, table_stride].
// A `window` of 0 is the whole context.
inline void attention(Pool& pool, const float* queries, uint16_t* keys, uint16_t* values,
                      const int32_t* kv_head_of, const int32_t* positions,
                      const int32_t* query_starts, const int32_t* page_table, float* out,
                      int64_t sequences, int64_t table_stride, int64_t heads, int64_t kv_heads,
                      int64_t head_dim, int64_t page_size, int64_t window, float scale) {
  const Pages pages{keys, values, kv_heads, head_dim, page_size};
  const std::vector<RowGroup> groups = group_rows(query_starts, sequences, kv_head_of, heads);
  pool.run(groups.size(), [&](int64_t task) {
    const RowGroup& group = groups[task];
    int64_t offsets[kMaxTileRows], starts[kMaxTileRows], ends[kMaxTileRows];
    for (int r = 0; r < group.rows; ++r) {
      const int64_t row = group.first_row + r;
      const int64_t token = query_starts[group.sequence] + row / group.group_size;
      offsets[r] = (token * heads + group.first_head + row % group.group_size) * head_dim;
      ends[r] = positions[token] + 1;
      starts[r] = window ? std::max(ends[r] - window, int64_t{0}) : 0;
    }
    const int32_t* page_ids = page_table + group.sequence * table_stride;
    const Context context{pages, page_ids, kv_head_of[group.first_head], starts[0] / page_size,
                          ends[group.rows - 1]};
    with_constant_rows(group.rows, [&](auto rows) {
      attend<rows()>(context, queries, offsets, starts, ends, scale, out);
    });
  });
}

}  // namespace shoal::SHOAL_ISA
