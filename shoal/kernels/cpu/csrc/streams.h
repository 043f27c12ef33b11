// Manifold-constrained hyper-connections, over streams[tokens, n, hidden].
#pragma once

#include "experts.h"

namespace shoal::SHOAL_ISA {

// out[hidden] = factors[n] @ streams[n, hidden], where the factors lie `step` apart.
inline void weigh_streams(const float* streams, const float* factors, int64_t step, int64_t n,
                          int64_t hidden, float* out) {
  for (int64_t d = 0; d < hidden; d += kLanes) {
    Vec sum = splat(0);
    for (int64_t s = 0; s < n; ++s) {
      sum = fma(splat(factors[s * step]), load_some(streams + s * hidden + d, hidden - d), sum);
    }
    store_some(out + d, hidden - d, sum);
  }
}

// Divides each line of matrix[n, n] by its sum. Lines begin `apart`, and their values `step` apart.
inline void normalise_lines(float* matrix, int64_t n, int64_t apart, int64_t step, float epsilon) {
  for (float* line = matrix; line < matrix + n * apart; line += apart) {
    float sum = 0;
    for (int64_t i = 0; i < n; ++i) sum += line[i * step];
    for (int64_t i = 0; i < n; ++i) line[i * step] /= sum + epsilon;
  }
}

// As `Kernels.collapse_streams` describes. Of the `count` mixes, all but the first n go out.
inline void collapse_streams(Pool& pool, const float* streams, const float* weight,
                             const float* scales, const float* biases, float* out, float* all_mixes,
                             int64_t tokens, int64_t n, int64_t hidden, int64_t count,
                             int64_t iterations, float norm_epsilon, float epsilon) {
  const int64_t width = n * hidden;
  pool.run(tokens, [&](int64_t token) {
    const float* own = streams + token * width;
    const float norm = 1 / std::sqrt(sum_of_squares(own, width) / width + norm_epsilon);
    float* logits = scratch(count);
    for (int64_t m = 0; m < count; ++m) {
      Vec sums[4] = {};  // so that no sum waits for the last
      for (int64_t d = 0; d < width; d += 4 * kLanes) {
        SHOAL_UNROLL
        for (int64_t v = 0; v < 4; ++v) {
          const int64_t at = d + v * kLanes, left = width - at;
          sums[v] = fma(load_some(own + at, left), load_some(weight + m * width + at, left), sums[v]);
        }
      }
      const float product = sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]) * norm;
      logits[m] = product * scales[std::min<int64_t>(m / n, 2)] + biases[m];
    }
    for (int64_t s = 0; s < n; ++s) logits[s] = sigmoid(logits[s]) + epsilon;
    weigh_streams(own, logits, 1, n, hidden, out + token * hidden);
    if (count == n) return;
    float *mixes = all_mixes + token * (count - n), *between = mixes + n;
    for (int64_t s = 0; s < n; ++s) {
      mixes[s] = 2 * sigmoid(logits[n + s]);
      float *from = logits + (2 + s) * n, *row = between + s * n;
      const float total = exponentiate(from, n, largest(from, n), 1, row);
      for (int64_t i = 0; i < n; ++i) row[i] = row[i] / total + epsilon;
    }
    for (int64_t i = 0; i < iterations; ++i) {
      if (i) normalise_lines(between, n, n, 1, epsilon);
      normalise_lines(between, n, 1, n, epsilon);
    }
  });
}

// `update` is [tokens, hidden], and `all_mixes` [tokens, n + n * n].
inline void expand_streams(Pool& pool, float* streams, const float* update, const float* all_mixes,
                           int64_t tokens, int64_t n, int64_t hidden) {
  each_row(pool, tokens, n * hidden, [&](int64_t token) {
    const float *mixes = all_mixes + token * (n + n * n), *added = update + token * hidden;
    float *own = streams + token * n * hidden, *before = scratch(n * hidden);
    std::copy_n(own, n * hidden, before);
    for (int64_t s = 0; s < n; ++s) {
      float* stream = own + s * hidden;
      weigh_streams(before, mixes + n + s, n, n, hidden, stream);
      for (int64_t d = 0; d < hidden; ++d) stream[d] += mixes[s] * added[d];
    }
  });
}

}  // namespace shoal::SHOAL_ISA
