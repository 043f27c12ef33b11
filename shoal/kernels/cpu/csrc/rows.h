// Caches of rows that all heads share, and the kernels that fill them.
#pragma once

#include "cache.h"
#include "recurrent.h"

namespace shoal::SHOAL_ISA {

// A cache as `RowPages` in pages.py describes it, and as a step's tokens see it.
template <class Code>
struct Rows {
  Code* codes;  // or null, for no cache
  float* scales;
  int64_t page_stride, scales_stride, width, page_size, ratio;
  const int32_t *positions, *query_starts, *page_table;
  int64_t sequences, table_stride;

  int64_t tokens() const { return query_starts[sequences]; }
  int64_t seen(int64_t token) const { return (positions[token] + 1) / ratio; }

  const int32_t* page_ids(int64_t token) const {
    const int32_t* next = std::upper_bound(query_starts, query_starts + sequences, token);
    return page_table + (next - query_starts - 1) * table_stride;
  }

  // `out` has room for whole vectors.
  void read(const int32_t* page_ids, int64_t row, float* out) const {
    const int64_t position = (row + 1) * ratio - 1;
    const int64_t page = page_ids[position / page_size], place = position % page_size / ratio;
    const Code* from = codes + page * page_stride + place * width;
    const Vec unit = splat(kIsScaled<Code> ? scales[page * scales_stride + place] : 1);
    for (int64_t d = 0; d < width; d += kLanes) store(out + d, widen(from + d) * unit);
  }
};

// As `Rotation` in arguments.py describes. `out` is [tokens, count, width].
inline void rotate_heads(Pool& pool, Strided heads, const int32_t* positions, const float* rope_table,
                         const float* gains, const float* biases, float* out, int64_t tokens,
                         int64_t count, int64_t width, int64_t rotary, int64_t first,
                         bool is_interleaved, bool is_inverse, int64_t lag, float epsilon) {
  each_row(pool, tokens * count, width, [&](int64_t row) {
    const int64_t token = row / count, half = rotary / 2;
    float* own = out + row * width;
    std::copy_n(heads.at(token, row % count), width, own);
    if (biases) {
      float sum = 0;
      for (int64_t d = 0; d < width; ++d) sum += own[d];
      for (int64_t d = 0; d < width; ++d) own[d] -= sum / width;
    }
    if (gains) rms_norm(own, gains, width, epsilon, own);
    for (int64_t d = 0; biases && d < width; ++d) own[d] += biases[d];
    const float* angles = rope_table + std::max<int64_t>(positions[token] - lag, 0) * rotary;
    for (int64_t i = 0; i < half; ++i) {
      float* a = own + first + (is_interleaved ? 2 * i : i);
      float* b = a + (is_interleaved ? 1 : half);
      const float cos = angles[i], sin = is_inverse ? -angles[half + i] : angles[half + i];
      const float turned = *a * cos - *b * sin;
      *b = *b * cos + *a * sin, *a = turned;
    }
  });
}

inline void store_rows(Pool& pool, const float* rows, const int32_t* slots, Rows<uint16_t> cache) {
  each_row(pool, cache.tokens(), cache.width, [&](int64_t token) {
    if ((cache.positions[token] + 1) % cache.ratio) return;
    const int64_t page = slots[token] / cache.page_size;
    const int64_t place = slots[token] % cache.page_size / cache.ratio;
    uint16_t* to = cache.codes + page * cache.page_stride + place * cache.width;
    narrow(rows + token * cache.width, cache.width, to, 1);
  });
}

// A softmax-weighted sum for a vector of channels, which takes one token at a time. Zeros are empty.
struct RunningSoftmax {
  Vec peak, total, weighted;

  void add(Vec gate, Vec value) {
    const Vec before = total > splat(0) ? peak : gate;
    peak = max(before, gate);
    const Vec old = exp_nonpositive(before - peak), fresh = exp_nonpositive(gate - peak);
    total = fma(total, old, fresh), weighted = fma(weighted, old, value * fresh);
  }
};

// As `Kernels.compress` describes. The state is [series, 3, width], and there are at most 2 series.
inline void compress(Pool& pool, const float* projected, const float* bias, States states, float* out,
                     int64_t ratio, int64_t series, int64_t width) {
  const int64_t blocks = ceil_div(width, kLanes);
  pool.run(states.sequences * blocks, [&](int64_t task) {
    const int64_t sequence = task / blocks, first = task % blocks * kLanes;
    const int64_t left = std::min<int64_t>(kLanes, width - first), last = series - 1;
    const int64_t start = states.query_starts[sequence], end = states.query_starts[sequence + 1];
    if (start == end) return;
    RunningSoftmax running[2];
    float stored[6][kLanes] = {};
    for (int i = 0; i < 3 * series; ++i) states.read(sequence, i * width + first, left, stored[i]);
    std::memcpy(running, stored, sizeof stored);
    for (int64_t token = start; token < end; ++token) {
      const int64_t place = states.positions[token] % ratio;
      for (int64_t s = 0; s < series; ++s) {
        const float* values = projected + (2 * token * series + s) * width + first;
        const Vec own_bias = load_some(bias + (place * series + s) * width + first, left);
        running[s].add(load_some(values + series * width, left) + own_bias, load_some(values, left));
      }
      Vec row = splat(0);
      if (place == ratio - 1) {
        row = running[last].weighted / running[last].total;
        running[last] = running[0], running[0] = RunningSoftmax{};
      }
      store_some(out + token * width + first, left, row);
    }
    std::memcpy(stored, running, sizeof stored);
    for (int i = 0; i < 3 * series; ++i) states.write(sequence, i * width + first, left, stored[i]);
  });
}

}  // namespace shoal::SHOAL_ISA
