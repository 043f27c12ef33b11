// A mixture of experts, apart from its matmuls: choosing, sorting tokens by expert, and adding up.
#pragma once

#include "activations.h"

namespace shoal::SHOAL_ISA {

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// The place of the largest value, which is then struck out. The first wins a tie, and a NaN loses.
inline int64_t take_best(float* values, int64_t size) {
  const float* found = std::find(values, values + size, largest(values, size));
  const int64_t best = found == values + size ? 0 : found - values;
  values[best] = std::numeric_limits<float>::quiet_NaN();
  return best;
}

// Leaves only the `kept` best of `groups` runs of experts in the running. A run scores the sum of
// its `judges` best.
inline void keep_best_groups(float* ranks, int64_t experts, int64_t groups, int64_t kept,
                             int64_t judges, float* spare) {
  const int64_t size = experts / groups;
  float *copy = spare, *scores = spare + experts;
  std::copy_n(ranks, experts, copy);
  for (int64_t g = 0; g < groups; ++g) {
    scores[g] = 0;
    for (int64_t j = 0; j < judges; ++j) {
      scores[g] += ranks[g * size + take_best(copy + g * size, size)];
    }
  }
  std::fill_n(copy, experts, -kInfinity);
  for (int64_t i = 0; i < kept; ++i) {
    const int64_t first = take_best(scores, groups) * size;
    std::copy_n(ranks + first, size, copy + first);
  }
  std::copy_n(copy, experts, ranks);
}

enum RouterScoring { kSoftmaxScores, kSigmoidScores, kRootSoftplusScores };

// Writes each expert's score, and returns their sum. A softmax's are yet to be divided by that.
inline float score_experts(const float* logits, int64_t experts, int64_t scoring, float* scores) {
  if (scoring == kSoftmaxScores) {
    return exponentiate(logits, experts, largest(logits, experts), 1, scores);
  }
  float sum = 0;
  for (int64_t e = 0; e < experts; ++e) {
    const float x = logits[e];
    sum += scores[e] = scoring == kSigmoidScores ? sigmoid(x) : std::sqrt(softplus(x));
  }
  return sum;
}

// Writes the weights of one token's `chosen` experts. `gains` may be null.
inline void weigh_experts(const float* scores, const int32_t* ids, const float* gains, int64_t chosen,
                          bool normalises, float scale, float* weights) {
  float sum = 1e-20f;
  for (int64_t i = 0; i < chosen; ++i) sum += scores[ids[i]];
  for (int64_t i = 0; i < chosen; ++i) {
    weights[i] = scores[ids[i]] / (normalises ? sum : 1) * (gains ? gains[ids[i]] * scale : scale);
  }
}

// Each token's `chosen` experts in ascending order, and their weights.
inline void route(Pool& pool, const float* logits, const float* bias, const float* gains,
                  int32_t* ids, float* weights, int64_t tokens, int64_t experts, int64_t chosen,
                  int64_t scoring, int64_t groups, int64_t kept_groups, int64_t judges,
                  bool normalises, float scale) {
  pool.run(tokens, [&](int64_t token) {
    float *scores = scratch(4 * experts), *ranks = scores + experts;
    const float total = score_experts(logits + token * experts, experts, scoring, scores);
    for (int64_t e = 0; e < experts; ++e) {
      if (scoring == kSoftmaxScores) scores[e] /= total;
      ranks[e] = scores[e] + (bias ? bias[e] : 0);
    }
    if (groups > 1) keep_best_groups(ranks, experts, groups, kept_groups, judges, ranks + experts);

    int32_t* own = ids + token * chosen;
    for (int64_t i = 0; i < chosen; ++i) own[i] = take_best(ranks, experts);
    std::sort(own, own + chosen);
    weigh_experts(scores, own, gains, chosen, normalises, scale, weights + token * chosen);
  });
}

// The same, where a token's experts are its row of table[vocabulary, chosen].
inline void route_by_token(Pool& pool, const float* logits, const int32_t* token_ids,
                           const int32_t* table, const float* gains, int32_t* ids, float* weights,
                           int64_t tokens, int64_t experts, int64_t chosen, int64_t scoring,
                           bool normalises, float scale) {
  pool.run(tokens, [&](int64_t token) {
    float* scores = scratch(experts);
    const float total = score_experts(logits + token * experts, experts, scoring, scores);
    for (int64_t e = 0; scoring == kSoftmaxScores && e < experts; ++e) scores[e] /= total;
    int32_t* own = ids + token * chosen;
    std::copy_n(table + token_ids[token] * chosen, chosen, own);
    weigh_experts(scores, own, gains, chosen, normalises, scale, weights + token * chosen);
  });
}

// Adds the real tokens to totals[2, experts]: how often each expert is chosen, and its probability.
inline void tally(Pool&, const float* logits, const int32_t* ids, const int32_t* real_tokens,
                  float* totals, int64_t tokens, int64_t experts, int64_t chosen, int64_t scoring) {
  float* scores = scratch(experts);
  for (int64_t token = 0; token < std::min<int64_t>(tokens, *real_tokens); ++token) {
    const float sum = score_experts(logits + token * experts, experts, scoring, scores);
    for (int64_t e = 0; e < experts; ++e) totals[experts + e] += scores[e] / sum;
    for (int64_t i = 0; i < chosen; ++i) ++totals[ids[token * chosen + i]];
  }
}

// out[token, choice] = table[ids[token, choice], token % turns].
inline void look_up(Pool&, const int32_t* ids, const int32_t* table, int32_t* out, int64_t tokens,
                    int64_t chosen, int64_t turns) {
  for (int64_t i = 0; i < tokens * chosen; ++i) out[i] = table[ids[i] * turns + i / chosen % turns];
}

// Copies each token once for each of its experts, to the row places[token, choice]. Expert e's rows
// begin at starts[e]. The id `experts` means none: its rows come last, and aren't written.
inline void dispatch(Pool& pool, const float* x, const int32_t* ids, float* rows, int32_t* starts,
                     int32_t* places, int64_t tokens, int64_t width, int64_t chosen,
                     int64_t experts) {
  std::fill_n(starts, experts + 1, 0);
  for (int64_t i = 0, unsent = 0; i < tokens * chosen; ++i) {
    places[i] = ids[i] < experts ? starts[ids[i] + 1]++ : unsent++;
  }
  for (int64_t e = 0; e < experts; ++e) starts[e + 1] += starts[e];
  pool.run(tokens, [&](int64_t token) {
    for (int64_t i = token * chosen; i < (token + 1) * chosen; ++i) {
      places[i] += starts[ids[i]];
      if (ids[i] < experts) std::copy_n(x + token * width, width, rows + places[i] * width);
    }
  });
}

// out[token] = shared[token], unless that is null, plus the token's rows by their weights.
inline void combine(Pool& pool, const float* rows, const int32_t* places, const float* weights,
                    const float* shared, float* out, int64_t tokens, int64_t width,
                    int64_t chosen) {
  pool.run(tokens, [&](int64_t token) {
    for (int64_t d = 0; d < width; d += kLanes) {
      Vec sum = shared ? load_some(shared + token * width + d, width - d) : splat(0);
      for (int64_t i = token * chosen; i < (token + 1) * chosen; ++i) {
        sum = fma(splat(weights[i]), load_some(rows + places[i] * width + d, width - d), sum);
      }
      store_some(out + token * width + d, width - d, sum);
    }
  });
}

}  // namespace shoal::SHOAL_ISA
