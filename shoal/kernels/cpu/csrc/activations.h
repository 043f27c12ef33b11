// Activation functions, and the gates that are made of them.
#pragma once

#include "simd.h"

namespace shoal::SHOAL_ISA {

inline Vec sigmoid(Vec x) {
  const Vec decay = exp_nonpositive(min(x, -x));
  return (x < splat(0) ? decay : splat(1)) / (splat(1) + decay);
}

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }
inline Vec silu(Vec x) { return x * sigmoid(x); }
inline Vec tanh(Vec x) { return fma(sigmoid(x + x), splat(2), splat(-1)); }

inline Vec signed_root(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = std::copysign(std::sqrt(std::abs(x[i])), x[i]);
  return x;
}

// In its tanh form.
inline Vec gelu(Vec x) {
  return x * sigmoid(x * fma(x * x, splat(0.07135482f), splat(1.5957691f)));
}

// x times the normal distribution's CDF, by formula 26.2.17 of Abramowitz and Stegun.
inline Vec erf_gelu(Vec x) {
  const Vec t = splat(1) / fma(max(-x, x), splat(0.2316419f), splat(1));
  Vec series = splat(1.330274429f);
  SHOAL_UNROLL
  for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
    series = fma(series, t, splat(term));
  }
  const Vec tail = series * t * splat(0.39894228f) * exp_nonpositive(x * x * splat(-0.5f));
  return x * (x < splat(0) ? tail : splat(1) - tail);
}

// out[rows, width] = Function(gate) * up, from gate_up[rows, 2 * width].
template <Vec (*Function)(Vec)>
void gated(Pool& pool, const float* gate_up, float* out, int64_t rows, int64_t width) {
  each_row(pool, rows, width, [&](int64_t row) {
    const float *gates = gate_up + row * 2 * width, *ups = gates + width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec gate = Function(load_some(gates + i, width - i));
      store_some(out + row * width + i, width - i, gate * load_some(ups + i, width - i));
    }
  });
}

inline void limited_swiglu(Pool& pool, const float* gate_up, float* out, int64_t rows,
                           int64_t width, float limit) {
  each_row(pool, rows, width, [&](int64_t row) {
    const float *gates = gate_up + row * 2 * width, *ups = gates + width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec gate = silu(min(splat(limit), load_some(gates + i, width - i)));
      const Vec up = max(splat(-limit), min(splat(limit), load_some(ups + i, width - i)));
      store_some(out + row * width + i, width - i, gate * up);
    }
  });
}

// From gate_up[rows, width, 2].
inline void clamped_swiglu(Pool& pool, const float* gate_up, float* out, int64_t rows,
                           int64_t width, float alpha, float limit) {
  each_row(pool, rows, width, [&](int64_t row) {
    const float* pairs = gate_up + row * 2 * width;
    float *gates = scratch(2 * width), *ups = gates + width;
    for (int64_t i = 0; i < width; ++i) gates[i] = pairs[2 * i], ups[i] = pairs[2 * i + 1];
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec gate = min(splat(limit), load_some(gates + i, width - i));
      const Vec up = max(splat(-limit), min(splat(limit), load_some(ups + i, width - i)));
      const Vec result = gate * sigmoid(gate * splat(alpha)) * (up + splat(1));
      store_some(out + row * width + i, width - i, result);
    }
  });
}

// As `Activation` in arguments.py.
enum Activation { kIdentity, kSigmoid, kSilu, kGelu, kRelu2, kTanh, kRootSigmoid, kErfGelu };

SHOAL_INLINE inline Vec apply(int64_t function, Vec x) {
  switch (function) {
    case kSigmoid: return sigmoid(x);
    case kSilu: return silu(x);
    case kGelu: return gelu(x);
    case kRelu2: return max(splat(0), x) * x;
    case kTanh: return tanh(x);
    case kRootSigmoid: return sigmoid(signed_root(x));
    case kErfGelu: return erf_gelu(x);
    default: return x;
  }
}

// out = plus + times * function(x * inner) * outer, over [tokens, heads, width]. `times` and `plus`
// may be null. If `is_scalar`, x has one value for each head.
inline void activate(Pool& pool, Strided x, Strided times, Strided plus, Strided out,
                     int64_t tokens, int64_t heads, int64_t width, bool is_scalar,
                     int64_t function, float inner, float outer) {
  each_row(pool, tokens * heads, width, [&](int64_t row) {
    const int64_t token = row / heads, head = row % heads;
    for (int64_t i = 0; i < width; i += kLanes) {
      const auto read = [&](Strided from) { return load_some(from.at(token, head) + i, width - i); };
      const Vec input = is_scalar ? splat(*x.at(token, head)) : read(x);
      Vec result = apply(function, input * splat(inner)) * splat(outer);
      if (times.data) result *= read(times);
      if (plus.data) result += read(plus);
      store_some(out.at(token, head) + i, width - i, result);
    }
  });
}

}  // namespace shoal::SHOAL_ISA
