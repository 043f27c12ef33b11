// Token selection without sorting. Top-k, top-p and min-p each come down to a least weight that a
// token needs; one uniform draw then picks among the survivors in order of id.
#pragma once

#include "simd.h"

namespace shoal::SHOAL_ISA {

// One row of the settings matrix.
struct Sampling {
  double temperature, top_k, top_p, min_p, uniform;
};

// The greatest w such that measure(x), summed over the weights x >= w, reaches `target`.
// Weights lie in [0, 1], where floats sort as their low 30 bits do: three radix passes find w.
template <class Measure>
float cutoff(const float* weights, int64_t size, double target, Measure measure, float* spare) {
  uint32_t found = 0;
  for (int shift = 20; shift >= 0; shift -= 10) {
    const auto digit = [&](const float* x) { return load<uint32_t>(x) >> shift & 1023; };
    double buckets[1024] = {};
    for (int64_t i = 0; i < size; ++i) buckets[digit(weights + i)] += measure(weights[i]);
    uint32_t bucket = 1023;
    for (; bucket > 0 && buckets[bucket] < target; --bucket) target -= buckets[bucket];
    found |= bucket << shift;

    int64_t kept = 0;
    for (int64_t i = 0; i < size; ++i) {
      if (digit(weights + i) == bucket) spare[kept++] = weights[i];
    }
    weights = spare, size = kept;
  }
  return load<float>(&found);
}

inline double mass_from(float least, const float* weights, int64_t size) {
  double mass = 0;
  for (int64_t i = 0; i < size; ++i) mass += weights[i] >= least ? weights[i] : 0;
  return mass;
}

inline bool has_nan(const float* row, int64_t size) {
  Vec found = splat(0);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec x = load_some(row + i, size - i);
    found = x == x ? found : x;
  }
  return std::isnan(sum_lanes(found));
}

// `peak` is the row's largest value.
inline int64_t first_place_of(float peak, const float* row, int64_t size) {
  constexpr int64_t kRun = 256;
  int64_t first = 0;
  while (largest(row + first, std::min(kRun, size - first)) != peak) first += kRun;
  return std::find(row + first, row + size, peak) - row;
}

inline int64_t sample_row(const float* logits, int64_t size, const Sampling& settings) {
  const float peak = largest(logits, size);
  if (!std::isfinite(peak) || has_nan(logits, size)) return -1;
  if (settings.temperature == 0) return first_place_of(peak, logits, size);

  float *weights = scratch(2 * size), *spare = weights + size;  // the likeliest token weighs 1
  exponentiate(logits, size, peak, 1 / settings.temperature, weights);
  float least = 0;
  if (settings.top_k > 0 && settings.top_k < size) {
    least = cutoff(weights, size, settings.top_k, [](float) { return 1.0; }, spare);
  }
  if (settings.top_p < 1) {
    const double target = settings.top_p * mass_from(least, weights, size);
    least = std::max(least, cutoff(weights, size, target, [](float w) { return w; }, spare));
  }
  least = std::min(std::max(least, static_cast<float>(settings.min_p)), 1.f);

  const double point = settings.uniform * mass_from(least, weights, size);
  double mass = 0;
  int64_t token = 0;
  for (int64_t i = 0; i < size && mass <= point; ++i) {
    if (weights[i] >= least && weights[i] > 0) mass += weights[i], token = i;
  }
  return token;
}

inline void sample(Pool& pool, const float* logits, const Sampling* settings, int32_t* tokens,
                   int64_t rows, int64_t width) {
  pool.run(rows, [&](int64_t row) {
    tokens[row] = sample_row(logits + row * width, width, settings[row]);
  });
}

}  // namespace shoal::SHOAL_ISA
