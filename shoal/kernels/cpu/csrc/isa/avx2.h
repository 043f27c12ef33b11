#pragma once

#include <immintrin.h>

SHOAL_BEGIN_TARGET("avx2,fma,f16c")

namespace shoal::SHOAL_ISA {

constexpr int kLanes = 8, kRegisters = 16;
typedef float Vec __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }

inline Vec load_half(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline Ints load_bytes(const int8_t* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
}

inline Ints load_shorts(const uint16_t* from) {
  return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void store_half(uint16_t* to, Vec x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints low_halves(Ints a, Ints b) {
  const __m256i mixed = _mm256_packus_epi32((__m256i)(a & 0xffff), (__m256i)(b & 0xffff));
  return (Ints)_mm256_permute4x64_epi64(mixed, 0b11011000);
}

inline Ints look_up_bytes(const int8_t* table, Ints places) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), (__m256i)places);
}

inline Ints multiply_bytes(Ints a, Ints b, int which) {
  return (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b & _mm256_set1_epi16(255 << 8 * which));
}

inline void interleave(const int16_t* first, const int16_t* second, Ints* out) {
  const __m256i a = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(first));
  const __m256i b = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(second));
  out[0] = (Ints)_mm256_unpacklo_epi16(a, b), out[1] = (Ints)_mm256_unpackhi_epi16(a, b);
}

#ifndef SHOAL_QUAD_OFFSET
#define SHOAL_HAS_WINOGRAD

// In assembly, since GCC would put off the additions, and run out of registers.
inline Ints add_pairs(Ints sums, Ints x, Ints weights) {
  Ints products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
      : "+x"(sums), "=&x"(products)
      : "x"(weights), "x"(x));
  return sums;
}

inline Ints add_pairs(Ints sums, int32_t x, Ints weights) {
  return add_pairs(sums, (Ints)_mm256_set1_epi32(x), weights);
}

// add_pairs(sums, a + b, c + d), where the additions are in int16.
inline Ints add_pairs_of_sums(Ints sums, Ints a, Ints b, Ints c, Ints d) {
  Ints left, right;
  asm("vpaddw %3, %4, %1; vpaddw %5, %6, %2; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0"
      : "+x"(sums), "=&x"(left), "=&x"(right)
      : "x"(a), "x"(b), "x"(c), "x"(d));
  return sums;
}

inline Ints add_half_quads(Ints sums, int32_t x, Ints weights) {
  Ints products;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
      : "+x"(sums), "=&x"(products)
      : "x"(weights), "x"(_mm256_set1_epi32(x)));
  return sums;
}

inline Ints join_halves(Ints sums, int32_t factors) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi32(factors));
}
#endif

}  // namespace shoal::SHOAL_ISA
