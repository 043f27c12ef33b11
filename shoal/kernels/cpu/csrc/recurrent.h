// The recurrent layers' kernels. Prefill and decode both go token by token, so they agree in bits.
#pragma once

#include "activations.h"

namespace shoal::SHOAL_ISA {

// The sequences' states, as `StatePages` in pages.py describes them.
struct States {
  float* memory;  // [parts, pages, chunk]
  int64_t parts, pages, chunk, offset;
  const int32_t *positions, *query_starts, *table;
  int64_t sequences, table_stride;

  // Copies the values from `first` on to `out`. A sequence's first token starts from zeros.
  void read(int64_t sequence, int64_t first, int64_t size, float* out) const {
    if (!positions[query_starts[sequence]]) return void(std::fill_n(out, size, 0.f));
    each_run(sequence, 0, first, size, [&](float* stored, int64_t done, int64_t count) {
      std::copy_n(stored, count, out + done);
    });
  }

  void write(int64_t sequence, int64_t first, int64_t size, const float* from) const {
    if (table[sequence * table_stride + 1] < 0) return;
    each_run(sequence, 1, first, size, [&](float* stored, int64_t done, int64_t count) {
      std::copy_n(from + done, count, stored);
    });
  }

  template <class Copy>
  void each_run(int64_t sequence, int which, int64_t first, int64_t size, const Copy& copy) const {
    const int32_t *row = table + sequence * table_stride, *page_ids = row + row[which];
    for (int64_t done = 0, count; done < size; done += count) {
      const int64_t index = (offset + first + done) / chunk, place = (offset + first + done) % chunk;
      count = std::min(chunk - place, size - done);
      copy(memory + (index % parts * pages + page_ids[index / parts]) * chunk + place, done, count);
    }
  }
};

constexpr int64_t kConvChannels = 512;  // in a task

// out[tokens, channels] = silu(bias + each channel's last `taps` inputs by weight[taps, channels]).
// For each block of channels, the state has the taps - 1 inputs before, oldest first.
inline void short_conv(Pool& pool, Strided x, const float* weight, const float* bias, States states,
                       float* out, int64_t channels, int64_t taps) {
  const int64_t blocks = ceil_div(channels, kConvChannels), kept = taps - 1;
  pool.run(states.sequences * blocks, [&](int64_t task) {
    const int64_t sequence = task / blocks, first = task % blocks * kConvChannels;
    const int64_t width = std::min(kConvChannels, channels - first);
    const int64_t start = states.query_starts[sequence], end = states.query_starts[sequence + 1];
    float* history = scratch(kept * width);
    states.read(sequence, first * kept, kept * width, history);
    const auto input = [&](int64_t token) {
      return token < start ? history + (token - start + kept) * width : x.at(token, 0) + first;
    };
    for (int64_t token = start; token < end; ++token) {
      float* __restrict sums = out + token * channels + first;
      for (int64_t i = 0; i < width; ++i) sums[i] = bias ? bias[first + i] : 0;
      for (int64_t tap = 0; tap < taps; ++tap) {
        const float *factors = weight + tap * channels + first, *inputs = input(token - kept + tap);
        for (int64_t i = 0; i < width; ++i) sums[i] += factors[i] * inputs[i];
      }
      for (int64_t i = 0; i < width; i += kLanes) {
        store_some(sums + i, width - i, silu(load_some(sums + i, width - i)));
      }
    }
    for (int64_t i = 0; i < kept; ++i) {
      std::copy_n(input(end - kept + i), width, history + i * width);
    }
    states.write(sequence, first * kept, kept * width, history);
  });
}

// As `NgramHash` in arguments.py describes. `out` is [tokens, heads].
inline void hash_ngrams(Pool& pool, const int32_t* ids, const uint64_t* multipliers,
                        const int64_t* starts, States states, int32_t* out, int64_t heads,
                        int64_t longest, int64_t end_id) {
  const int64_t kept = longest - 1, heads_each = heads / kept;
  pool.run(states.sequences, [&](int64_t sequence) {
    const int64_t start = states.query_starts[sequence], end = states.query_starts[sequence + 1];
    float* history = scratch(kept);
    states.read(sequence, 0, kept, history);
    const auto id_of = [&](int64_t token) -> int64_t {
      return token < start ? history[token - start + kept] - 1 : ids[token];
    };
    for (int64_t token = start; token < end; ++token) {
      uint64_t hash = ids[token] * multipliers[0];
      for (int64_t back = 1, id = -1; back < longest; ++back) {
        if (id != end_id) id = id_of(token - back) < 0 ? end_id : id_of(token - back);
        hash ^= id * multipliers[back];
        for (int64_t h = (back - 1) * heads_each; h < back * heads_each; ++h) {
          out[token * heads + h] = starts[h] + hash % (starts[h + 1] - starts[h]);
        }
      }
    }
    for (int64_t i = 0; i < kept; ++i) history[i] = id_of(end - kept + i) + 1;
    states.write(sequence, 0, kept, history);
  });
}

inline void unit_length(const float* from, int64_t size, float gain, float* out) {
  const Vec scale = splat(gain / std::sqrt(sum_of_squares(from, size) + 1e-6f));
  for (int64_t i = 0; i < size; i += kLanes) {
    store_some(out + i, size - i, load_some(from + i, size - i) * scale);
  }
}

// A head's state is [key_dim, value_dim], kept in blocks of columns that fit the L1 cache. A block
// takes a run of tokens before the next one does.
constexpr int kScanVectors = 4;
constexpr int64_t kScanColumns = kScanVectors * kLanes, kScanTokens = 16;

// One token's part in one head. Mamba-2 has no `strength`, and the delta rule no `step`.
struct ScanToken {
  const float *query, *key, *decays;  // each [key_dim]
  float strength, step;
};

// block[key_dim, width] takes one token, and `out` gets its query times the new block.
template <bool IsDelta, bool IsWhole>
void scan_token(float* block, int64_t key_dim, int64_t some, const ScanToken token,
                const float* value, float skip, float* out) {
  const int64_t width = IsWhole ? kScanColumns : some;
  const auto each = [&](auto visit) SHOAL_INLINE {
    SHOAL_UNROLL
    for (int v = 0; v < kScanVectors; ++v) visit(v, v * kLanes, width - v * kLanes);
  };
  Vec updates[kScanVectors] = {}, results[kScanVectors] = {};
  for (int64_t i = 0; IsDelta && i < key_dim; ++i) {
    const Vec key = splat(token.key[i] * token.decays[i]);
    each([&](int v, int64_t at, int64_t left) SHOAL_INLINE {
      updates[v] = fma(key, load_some(block + i * width + at, left), updates[v]);
    });
  }
  each([&](int v, int64_t at, int64_t left) SHOAL_INLINE {
    const Vec own = load_some(value + at, left);
    updates[v] = IsDelta ? (own - updates[v]) * splat(token.strength) : own * splat(token.step);
    if (!IsDelta) results[v] = own * splat(skip);
  });
  for (int64_t i = 0; i < key_dim; ++i) {
    const Vec decay = splat(token.decays[i]), key = splat(token.key[i]);
    const Vec query = splat(token.query[i]);
    each([&](int v, int64_t at, int64_t left) SHOAL_INLINE {
      const Vec state = fma(key, updates[v], load_some(block + i * width + at, left) * decay);
      store_some(block + i * width + at, left, state);
      results[v] = fma(query, state, results[v]);
    });
  }
  each([&](int v, int64_t at, int64_t left) SHOAL_INLINE {
    store_some(out + at, left, results[v]);
  });
}

// The gated delta rule or Mamba-2's scan, as `Kernels.scan` defines them. A head has `rates` steps
// and step biases: 1, or key_dim. `out` is [tokens, heads, value_dim].
template <bool IsDelta>
void scan(Pool& pool, Strided queries, Strided keys, Strided values, Strided steps,
          Strided strengths, const int32_t* key_head_of, const float* log_rates,
          const float* step_bias, const float* skips, States states, float* out, int64_t heads,
          int64_t key_dim, int64_t value_dim, int64_t rates) {
  const int64_t size = key_dim * value_dim;
  pool.run(states.sequences * heads, [&](int64_t task) {
    const int64_t sequence = task / heads, head = task % heads;
    const int64_t end = states.query_starts[sequence + 1];
    const float rate = -std::exp(log_rates[head]), skip = IsDelta ? 0 : skips[head];
    float *state = scratch(size + 3 * kScanTokens * key_dim), *vectors = state + size;
    states.read(sequence, head * size, size, state);

    const auto prepare = [&](int64_t token, float* room) {
      ScanToken own{queries.at(token, key_head_of[head]), keys.at(token, key_head_of[head]), room};
      for (int64_t i = 0; i < rates; ++i) {
        own.step = softplus(steps.at(token, head)[i] + step_bias[head * rates + i]);
        room[i] = std::exp(rate * own.step);
      }
      std::fill(room + rates, room + key_dim, room[0]);
      if (IsDelta) {
        unit_length(own.query, key_dim, 1 / std::sqrt(static_cast<float>(key_dim)), room + key_dim);
        unit_length(own.key, key_dim, 1, room + 2 * key_dim);
        own.query = room + key_dim, own.key = room + 2 * key_dim;
        own.strength = sigmoid(splat(*strengths.at(token, head)))[0];
      }
      return own;
    };
    for (int64_t first = states.query_starts[sequence]; first < end; first += kScanTokens) {
      const int64_t count = std::min(kScanTokens, end - first);
      ScanToken run[kScanTokens];
      for (int64_t t = 0; t < count; ++t) run[t] = prepare(first + t, vectors + 3 * t * key_dim);
      for (int64_t column = 0; column < value_dim; column += kScanColumns) {
        const int64_t width = std::min(kScanColumns, value_dim - column);
        const auto take =
            width == kScanColumns ? scan_token<IsDelta, true> : scan_token<IsDelta, false>;
        for (int64_t token = first; token < first + count; ++token) {
          float* result = out + (token * heads + head) * value_dim + column;
          const float* value = values.at(token, head) + column;
          take(state + column * key_dim, key_dim, width, run[token - first], value, skip, result);
        }
      }
    }
    states.write(sequence, head * size, size, state);
  });
}

}  // namespace shoal::SHOAL_ISA
