#pragma once

#include <immintrin.h>

#ifdef SHOAL_QUAD_OFFSET
SHOAL_BEGIN_TARGET("avx512vnni,avx512f,avx512bw,avx2,fma,f16c")
#else
SHOAL_BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c")
#endif

namespace shoal::SHOAL_ISA {

constexpr int kLanes = 16, kRegisters = 32;
typedef float Vec __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }

inline Vec load_half(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline Ints load_bytes(const int8_t* from) {
  return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline Ints load_shorts(const uint16_t* from) {
  return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline void store_half(uint16_t* to, Vec x) {
  const __m256i halves = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), halves);
}

inline Ints low_halves(Ints a, Ints b) {
  const Ints lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Ints evens = 4 * lanes | (4 * lanes + 2) << 16;  // as int16: 0, 2, 4, ...
  return (Ints)_mm512_permutex2var_epi16((__m512i)a, (__m512i)evens, (__m512i)b);
}

inline Ints look_up_bytes(const int8_t* table, Ints places) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), (__m512i)places);
}

inline Ints multiply_bytes(Ints a, Ints b, int which) {
  return (Ints)_mm512_maddubs_epi16((__m512i)a, (__m512i)b & _mm512_set1_epi16(255 << 8 * which));
}

inline void interleave(const int16_t* first, const int16_t* second, Ints* out) {
  const __m512i a = _mm512_loadu_si512(reinterpret_cast<const __m512i*>(first));
  const __m512i b = _mm512_loadu_si512(reinterpret_cast<const __m512i*>(second));
  out[0] = (Ints)_mm512_unpacklo_epi16(a, b), out[1] = (Ints)_mm512_unpackhi_epi16(a, b);
}

#ifndef SHOAL_QUAD_OFFSET
// In assembly, since GCC would put off the additions, and run out of registers.
inline Ints add_pairs(Ints sums, int32_t x, Ints weights) {
  Ints products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(products)
      : "v"(weights), "v"(_mm512_set1_epi32(x)));
  return sums;
}

inline Ints add_half_quads(Ints sums, int32_t x, Ints weights) {
  Ints products;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
      : "+v"(sums), "=&v"(products)
      : "v"(weights), "v"(_mm512_set1_epi32(x)));
  return sums;
}

inline Ints join_halves(Ints sums, int32_t factors) {
  return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi32(factors));
}
#endif

}  // namespace shoal::SHOAL_ISA
