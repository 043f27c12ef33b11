#pragma once

#include <immintrin.h>

SHOAL_BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c")

namespace shoal::SHOAL_ISA {

constexpr int kLanes = 16, kRegisters = 32;
using Vec = __m512;

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

inline Vec load_half(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline void store_half(uint16_t* to, Vec x) {
  const __m256i halves = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), halves);
}

inline Vec multiply_pairs(Vec a, Vec b) { return (Vec)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

}  // namespace shoal::SHOAL_ISA
