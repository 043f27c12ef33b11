// RMSNorm and LayerNorm.
#pragma once

#include "simd.h"

namespace shoal::SHOAL_ISA {

// `weight` may be null.
inline void rms_norm(const float* row, const float* weight, int64_t width, float epsilon,
                     float* out) {
  const Vec scale = splat(1 / std::sqrt(sum_of_squares(row, width) / width + epsilon));
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec normed = load_some(row + i, width - i) * scale;
    store_some(out + i, width - i, weight ? normed * load_some(weight + i, width - i) : normed);
  }
}

// residual += update * scale, unless that is null; then out = RMSNorm(residual) * weight. The rows
// take the `groups` weights in turn.
inline void add_rms_norm(Pool& pool, float* residual, const float* update, const float* weight,
                         float* out, int64_t rows, int64_t width, int64_t groups, float epsilon,
                         float scale) {
  each_row(pool, rows, width, [&](int64_t row) {
    float* stream = residual + row * width;
    for (int64_t i = 0; update && i < width; i += kLanes) {
      const Vec added = load_some(update + row * width + i, width - i) * splat(scale);
      store_some(stream + i, width - i, load_some(stream + i, width - i) + added);
    }
    rms_norm(stream, weight + row % groups * width, width, epsilon, out + row * width);
  });
}

// residual = LayerNorm(residual + update), where weights[2, width] are the gains and the biases.
inline void add_layer_norm(Pool& pool, float* residual, const float* update, const float* weights,
                           int64_t rows, int64_t width, float epsilon) {
  each_row(pool, rows, width, [&](int64_t row) {
    float* stream = residual + row * width;
    const auto read = [&](const float* from, int64_t i) { return load_some(from + i, width - i); };
    Vec sum = splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec x = read(stream, i) + read(update + row * width, i);
      store_some(stream + i, width - i, x), sum += x;
    }
    const Vec mean = splat(sum_lanes(sum) / width);
    for (int64_t i = 0; i < width; i += kLanes) {
      store_some(stream + i, width - i, read(stream, i) - mean);
    }
    const Vec scale = splat(1 / std::sqrt(sum_of_squares(stream, width) / width + epsilon));
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec result = fma(read(stream, i) * scale, read(weights, i), read(weights + width, i));
      store_some(stream + i, width - i, result);
    }
  });
}

}  // namespace shoal::SHOAL_ISA
