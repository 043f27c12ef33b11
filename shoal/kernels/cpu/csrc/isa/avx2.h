#pragma once

#include <immintrin.h>

SHOAL_BEGIN_TARGET("avx2,fma,f16c")

namespace shoal::SHOAL_ISA {

constexpr int kLanes = 8, kRegisters = 16;
using Vec = __m256;

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline Vec load_half(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void store_half(uint16_t* to, Vec x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline Vec multiply_pairs(Vec a, Vec b) { return (Vec)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

}  // namespace shoal::SHOAL_ISA
