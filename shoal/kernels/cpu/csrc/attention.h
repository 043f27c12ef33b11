// Causal attention over pages. Prefill and decode are the same code: a row is one query head of
// one token, and its result depends on no other row.
#pragma once

#include "activations.h"
#include "cache.h"
#include "tile.h"

namespace shoal::SHOAL_ISA {

// Rows of one sequence that read the same KV head, numbered token by token over the `group_size`
// query heads from `first_head`.
struct RowGroup {
  int32_t sequence, first_head, group_size, first_row, rows;
};

// One KV head of one sequence, from `first_page` up to position `length`.
template <class Code>
struct Context {
  const Pages<Code>& pages;
  const int32_t* page_ids;
  int64_t head, first_page, length;
  const Context* next = nullptr;  // that the thread will probably read after this one
  bool was_just_read = false;     // by the rows before these, so that it needs no prefetching

  int64_t last_page() const { return (length - 1) / pages.page_size; }

  // What to prefetch in place of a `page` past the `last`. After the keys come the values, and then
  // the next context's keys.
  const Code* keys_or_later(int64_t page, int64_t last) const {
    if (page <= last) return pages.keys(page_ids[page], head);
    return pages.values(page_ids[std::min(first_page + page - last - 1, last)], head);
  }
  const Code* values_or_later(int64_t page, int64_t last) const {
    if (page <= last) return pages.values(page_ids[page], head);
    const int64_t later = std::min(next->first_page + page - last - 1, next->last_page());
    return pages.keys(next->page_ids[later], next->head);
  }

  // scores[Rows, length] = queries[Rows, head_dim] @ keys. A vector that overhangs its page leaves
  // rubbish, which the next vector's store covers, or which lies past `length`.
  template <int Rows>
  void score(const float* queries, float* scores, int64_t scores_stride) const {
    constexpr int kVectors = Tile<Rows>::kVectors;
    const int64_t page_size = pages.page_size, last_page = this->last_page();
    for (int64_t page = first_page, place = 0; page * page_size + place < length;) {
      const Code *keys[kVectors], *ahead[kVectors];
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
          b[v] = widen(keys[v] + d * page_size);
        }
      });
      tile.each([&](int r, int v, Vec sum) SHOAL_INLINE {
        store(scores + r * scores_stride + starts[v], sum);
      });
    }
  }

  // Multiplies a row of scores or weights by each position's scale.
  void rescale(const float* all_scales, float* row) const {
    const int64_t page_size = pages.page_size;
    for (int64_t page = first_page; page * page_size < length; ++page) {
      const float* scales = all_scales + pages.row(page_ids[page], head);
      const int64_t size = std::min(page_size, length - page * page_size);
      for (int64_t i = 0; i < size; ++i) row[page * page_size + i] *= scales[i];
    }
  }

  // mixed[Rows, width] += weights[Rows, length] @ values, in runs of pages that fit the L1 cache.
  template <int Rows>
  void mix(const float* weights, int64_t weights_stride, int64_t width, float* mixed,
           int64_t mixed_stride) const {
    constexpr int kVectors = Tile<Rows>::kVectors;
    const int64_t page_size = pages.page_size, head_dim = pages.head_dim;
    const int64_t last_page = this->last_page(), run = ceil_div(8192, page_size * head_dim);
    for (int64_t first = first_page; first <= last_page; first += run) {
      for (int64_t d = 0; d < width; d += kVectors * kLanes) {
        const auto at = [&](int r, int v) { return mixed + r * mixed_stride + d + v * kLanes; };
        Tile<Rows> tile;
        tile.each([&](int r, int v, Vec& sum) SHOAL_INLINE { sum = load(at(r, v)); });
        for (int64_t page = first; page < first + run && page <= last_page; ++page) {
          const Code* values = pages.values(page_ids[page], head) + d;
          const int64_t later = page_ids[std::min(page + kPagesAhead, last_page)];
          const Code* ahead = pages.values(later, head) + d;
          const int64_t start = page * page_size, depth = std::min(page_size, length - start);
          const float* own = weights + start;
          tile.accumulate(own, weights_stride, depth, [&](int64_t p, Vec* b) SHOAL_INLINE {
            SHOAL_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              if (v * kLanes % 32 == 0) __builtin_prefetch(ahead + p * head_dim + v * kLanes);
              b[v] = widen(values + p * head_dim + v * kLanes);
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

// A row sees the positions from `start` up to `end`, and its result belongs at `offset`.
struct Row {
  int64_t start, end, offset;
  float sink = -kInfinity;
  const int32_t* blocks = nullptr;  // if so, it sees only these, as `select_blocks` lists them

  float sink_weight(float peak) const { return sink == -kInfinity ? 0 : std::exp(sink - peak); }
};

// How products become scores. A `cap` of 0 is none, and `block` is for rows that have blocks.
struct Scoring {
  float scale, cap = 0;
  int64_t block = 0;
};

// Sets the scores from `first` up to `end` to minus infinity, in whole vectors at absolute positions.
inline void strike_out(float* scores, int64_t first, int64_t end) {
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  for (int32_t i = first / kLanes * kLanes; i < end; i += kLanes) {
    const Ints at = lanes + i;
    const Vec before = at < static_cast<int32_t>(first) ? load(scores + i) : splat(-kInfinity);
    store(scores + i, at < static_cast<int32_t>(end) ? before : load(scores + i));
  }
}

// Caps a row's products, from `low` up to `high`, and strikes out those that it doesn't see. Returns
// what they must then be multiplied by.
inline float mask(float* scores, int64_t low, int64_t high, const Row& row, Scoring scoring) {
  for (int64_t i = low; scoring.cap && i < high; i += kLanes) {
    store(scores + i, tanh(load(scores + i) * splat(scoring.scale / scoring.cap)));
  }
  strike_out(scores, low, row.start);
  strike_out(scores, row.end, high);
  for (int64_t i = 0, seen = 0; row.blocks && seen < row.end; ++i) {
    strike_out(scores, seen, row.blocks[i] * scoring.block);
    seen = (row.blocks[i] + 1) * scoring.block;
  }
  return scoring.cap ? scoring.cap : scoring.scale;
}

// The first `width` dimensions of the values, weighted by the softmax of the scores. `mixed` is
// room to work in.
template <int Rows, class Code>
void average(const Context<Code>& context, const Row* rows, float* scores, int64_t scores_stride,
             Scoring scoring, int64_t width, float* mixed, float* out) {
  // Whole vectors at absolute positions, so that a position's lane in the sum never varies.
  const int64_t low = context.first_page * context.pages.page_size / kLanes * kLanes;
  const int64_t high = round_up(context.length, kLanes);
  float totals[Rows];
  for (int r = 0; r < Rows; ++r) {
    float* own = scores + r * scores_stride;
    if (kIsScaled<Code>) context.rescale(context.pages.all_key_scales, own);
    const float scale = mask(own, low, high, rows[r], scoring);
    const float peak = largest(own + low, high - low);
    const float total = exponentiate(own + low, high - low, peak, scale, own + low);
    totals[r] = total + rows[r].sink_weight(peak * scale);
    if (kIsScaled<Code>) context.rescale(context.pages.all_value_scales, own);
  }

  const int64_t stride = round_up(width, kOverhang);
  std::fill_n(mixed, Rows * stride, 0.f);
  context.template mix<Rows>(scores, scores_stride, width, mixed, stride);
  for (int r = 0; r < Rows; ++r) {
    for (int64_t d = 0; d < width; d += kLanes) {
      const Vec mean = load(mixed + r * stride + d) / splat(totals[r]);
      store_some(out + rows[r].offset + d, width - d, mean);
    }
  }
}

// A row's query lies at the same offset as its result.
template <int Rows, class Code>
void attend(const Context<Code>& context, const float* queries, const Row* rows, Scoring scoring,
            float* out) {
  const int64_t head_dim = context.pages.head_dim, mixed_stride = round_up(head_dim, kOverhang);
  const int64_t stride = round_up(context.length, kLanes) + kOverhang;
  float* mixed = scratch(Rows * (mixed_stride + stride + head_dim));
  float *scores = mixed + Rows * mixed_stride, *gathered = scores + Rows * stride;
  for (int r = 0; r < Rows; ++r) {
    std::copy_n(queries + rows[r].offset, head_dim, gathered + r * head_dim);
  }
  context.template score<Rows>(gathered, scores, stride);
  average<Rows>(context, rows, scores, stride, scoring, head_dim, mixed, out);
}

inline std::vector<RowGroup> group_rows(const int32_t* query_starts, int32_t sequences,
                                        const int32_t* kv_head_of, int32_t heads, int32_t threads) {
  // A few rows are spread over the threads, though several then read the same keys.
  const int32_t height = std::clamp(query_starts[sequences] * heads / threads, 1, kMaxTileRows);
  std::vector<RowGroup> groups;
  // By head first, so that a prefix which sequences share stays in one thread's cache.
  for (int32_t head = 0, size; head < heads; head += size) {
    for (size = 1; head + size < heads && kv_head_of[head + size] == kv_head_of[head];) ++size;
    for (int32_t s = 0; s < sequences; ++s) {
      const int32_t rows = (query_starts[s + 1] - query_starts[s]) * size;
      for (int32_t row = 0; row < rows; row += height) {
        groups.push_back({s, head, size, row, std::min(rows - row, height)});
      }
    }
  }
  return groups;
}

// `queries` and `out` are [tokens, heads, head_dim], and `page_table` [sequences, table_stride].
// A `window` of 0 is the whole context. sinks[heads] and blocks[tokens, blocks_stride] may be null.
// A token sees up to its entry in `last_seen`, which for a sequence's last token is its position.
template <class Code>
void attention(Pool& pool, const float* queries, Pages<Code> pages, const int32_t* kv_head_of,
               const float* sinks, const int32_t* blocks, const int32_t* last_seen,
               const int32_t* query_starts, const int32_t* page_table, float* out,
               int64_t sequences, int64_t table_stride, int64_t heads, int64_t window,
               int64_t blocks_stride, int64_t block, float scale, float cap) {
  const std::vector<RowGroup> groups =
      group_rows(query_starts, sequences, kv_head_of, heads, pool.threads());
  const auto row_of = [&](const RowGroup& group, int32_t r) {
    const int32_t row = group.first_row + r, head = group.first_head + row % group.group_size;
    const int64_t token = query_starts[group.sequence] + row / group.group_size;
    const int64_t last = query_starts[group.sequence + 1] - 1;
    const int64_t position = last_seen[last] - (last - token);
    return Row{window ? std::max(position + 1 - window, int64_t{0}) : 0, last_seen[token] + 1,
               (token * heads + head) * pages.head_dim, sinks ? sinks[head] : -kInfinity,
               blocks ? blocks + token * blocks_stride : nullptr};
  };
  const auto context_of = [&](const RowGroup& group) {
    return Context<Code>{pages, page_table + group.sequence * table_stride,
                         kv_head_of[group.first_head], row_of(group, 0).start / pages.page_size,
                         row_of(group, group.rows - 1).end};
  };
  pool.run(groups.size(), [&](size_t task) {
    const RowGroup &group = groups[task], &following = groups[std::min(task + 1, groups.size() - 1)];
    Row rows[kMaxTileRows];
    for (int r = 0; r < group.rows; ++r) rows[r] = row_of(group, r);
    for (int r = 0; r < following.rows; ++r) {
      const float* query = queries + row_of(following, r).offset;
      for (int64_t d = 0; d < pages.head_dim; d += 16) __builtin_prefetch(query + d);
    }
    const Context<Code> next = context_of(following);
    Context<Code> context = context_of(group);
    context.next = &next, context.was_just_read = group.first_row > 0;
    with_constant_rows(group.rows, [&](auto count) {
      attend<count()>(context, queries, rows, {scale, cap, block}, out);
    });
  });
}

}  // namespace shoal::SHOAL_ISA
