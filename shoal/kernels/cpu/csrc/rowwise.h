// Kernels that make a pass or two over each row.
#pragma once

#include "simd.h"

namespace shoal::SHOAL_ISA {

// residual += update, unless that is null; then out = RMSNorm(residual) * weight.
inline void add_rms_norm(Pool& pool, float* residual, const float* update, const float* weight,
                         float* out, int64_t rows, int64_t width, float epsilon) {
  pool.run(rows, [&](int64_t row) {
    float* stream = residual + row * width;
    Vec squares = splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec x = load_some(stream + i, width - i);
      if (update) {
        x += load_some(update + row * width + i, width - i);
        store_some(stream + i, width - i, x);
      }
      squares = fma(x, x, squares);
    }
    const Vec scale = splat(1 / std::sqrt(sum_lanes(squares) / width + epsilon));
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec normed = load_some(stream + i, width - i) * scale;
      store_some(out + row * width + i, width - i, normed * load_some(weight + i, width - i));
    }
  });
}

// out[rows, width] = silu(gate) * up, from gate_up[rows, 2 * width].
inline void swiglu(Pool& pool, const float* gate_up, float* out, int64_t rows, int64_t width) {
  pool.run(rows, [&](int64_t row) {
    const float *gates = gate_up + row * 2 * width, *ups = gates + width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec gate = load_some(gates + i, width - i);
      const Vec decay = exp_nonpositive(min(gate, -gate));
      const Vec sigmoid = (gate < splat(0) ? decay : splat(1)) / (splat(1) + decay);
      store_some(out + row * width + i, width - i, gate * sigmoid * load_some(ups + i, width - i));
    }
  });
}

inline void log_softmax(Pool& pool, const float* logits, float* out, int64_t rows, int64_t width) {
  pool.run(rows, [&](int64_t row) {
    const float* from = logits + row * width;
    float* to = out + row * width;
    const float peak = largest(from, width);
    const Vec log_total = splat(std::log(exponentiate(from, width, peak, 1, to)));
    for (int64_t i = 0; i < width; i += kLanes) {
      store_some(to + i, width - i, load_some(from + i, width - i) - splat(peak) - log_total);
    }
  });
}

}  // namespace shoal::SHOAL_ISA
