// AVX-512 with VNNI and AMX, made of AVX2 halves and plain loops, for hosts without the real thing.
#pragma once

#define SHOAL_QUAD_OFFSET 128
#define SHOAL_HAS_WINOGRAD

#include <immintrin.h>

namespace shoal::SHOAL_ISA {

constexpr int kLanes = 16, kRegisters = 32;
typedef float Vec __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));

union Halves {
  Vec whole;
  __m256 half[2];
};

inline Vec splat(float x) { return x - Vec{}; }

inline Vec fma(Vec a, Vec b, Vec c) {
  Halves x{a}, y{b}, z{c};
  for (int i : {0, 1}) z.half[i] = _mm256_fmadd_ps(x.half[i], y.half[i], z.half[i]);
  return z.whole;
}

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }

inline Ints low_halves(Ints a, Ints b) {
  int16_t halves[2 * kLanes];
  for (int i = 0; i < kLanes; ++i) halves[i] = a[i], halves[kLanes + i] = b[i];
  std::memcpy(&a, halves, sizeof a);
  return a;
}

inline Vec load_half(const uint16_t* from) {
  Halves x;
  for (int i : {0, 1}) x.half[i] = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from + i));
  return x.whole;
}

inline Ints load_bytes(const int8_t* from) {
  Ints x;
  for (int i = 0; i < kLanes; ++i) x[i] = from[i];
  return x;
}

inline Ints load_shorts(const uint16_t* from) {
  Ints x;
  for (int i = 0; i < kLanes; ++i) x[i] = from[i];
  return x;
}

inline void store_half(uint16_t* to, Vec x) {
  for (int i : {0, 1}) _mm_storeu_si128((__m128i*)to + i, _mm256_cvtps_ph(Halves{x}.half[i], 0));
}

inline Ints look_up_bytes(const int8_t* table, Ints places) {
  const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  Halves y{(Vec)places};
  for (__m256& half : y.half) half = (__m256)_mm256_shuffle_epi8(entries, (__m256i)half);
  return (Ints)y.whole;
}

inline Ints multiply_bytes(Ints a, Ints b, int which) {
  Halves x{(Vec)a}, y{(Vec)(b & (int32_t)(0x00ff00ffu << 8 * which))};
  for (int i : {0, 1}) {
    y.half[i] = (__m256)_mm256_maddubs_epi16((__m256i)x.half[i], (__m256i)y.half[i]);
  }
  return (Ints)y.whole;
}

inline void interleave(const int16_t* first, const int16_t* second, Ints* out) {
  Halves low, high;
  for (int i : {0, 1}) {
    const __m256i a = _mm256_loadu_si256((const __m256i*)first + i);
    const __m256i b = _mm256_loadu_si256((const __m256i*)second + i);
    low.half[i] = (__m256)_mm256_unpacklo_epi16(a, b);
    high.half[i] = (__m256)_mm256_unpackhi_epi16(a, b);
  }
  out[0] = (Ints)low.whole, out[1] = (Ints)high.whole;
}

inline Ints add_pairs(Ints sums, Ints x, Ints weights) {
  Halves a{(Vec)x}, b{(Vec)weights};
  for (int i : {0, 1}) b.half[i] = (__m256)_mm256_madd_epi16((__m256i)a.half[i], (__m256i)b.half[i]);
  return sums + (Ints)b.whole;
}

inline Ints add_pairs(Ints sums, int32_t x, Ints weights) {
  return add_pairs(sums, Ints{} + x, weights);
}

inline Ints add_pairs_of_sums(Ints sums, Ints a, Ints b, Ints c, Ints d) {
  typedef uint16_t Wrapping __attribute__((vector_size(64)));
  return add_pairs(sums, (Ints)((Wrapping)a + (Wrapping)b), (Ints)((Wrapping)c + (Wrapping)d));
}

inline Ints add_quads(Ints sums, int32_t x, Ints weights) {
  for (int i = 0; i < 4; ++i) sums += (weights >> 8 * i & 255) * static_cast<int8_t>(x >> 8 * i);
  return sums;
}

// As the hardware does, these fault on a tile that isn't configured, and follow its shape.
struct TileShapes {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
inline thread_local TileShapes shapes;
inline thread_local int8_t tiles[8][16][64];

inline void configure_tiles(const void* from) { std::memcpy(&shapes, from, sizeof shapes); }
inline void release_tiles() { shapes = {}; }

template <int Tile>
int rows_of() {
  if (shapes.palette != 1 || shapes.start_row || !shapes.rows[Tile]) std::abort();
  return shapes.rows[Tile];
}

template <int Tile>
void zero_tile() {
  std::memset(tiles[Tile], 0, rows_of<Tile>() * 64);
}

template <int Tile>
void load_tile(const void* from, int64_t stride) {
  for (int r = 0; r < rows_of<Tile>(); ++r) {
    std::memcpy(tiles[Tile][r], (const char*)from + r * stride, shapes.row_bytes[Tile]);
  }
}

template <int Tile>
void store_tile(void* to) {
  for (int r = 0; r < rows_of<Tile>(); ++r) {
    std::memcpy((char*)to + r * 64, tiles[Tile][r], shapes.row_bytes[Tile]);
  }
}

template <int Sums, int Rows, int Columns>
void multiply_tiles() {
  if (rows_of<Sums>() != rows_of<Rows>() || shapes.row_bytes[Rows] != 4 * rows_of<Columns>()) {
    std::abort();
  }
  for (int r = 0; r < rows_of<Sums>(); ++r) {
    for (int n = 0; n < shapes.row_bytes[Sums]; n += 4) {
      int32_t sum;
      std::memcpy(&sum, &tiles[Sums][r][n], 4);
      for (int k = 0; k < shapes.row_bytes[Rows]; ++k) {
        sum += tiles[Rows][r][k] * tiles[Columns][k / 4][n + k % 4];
      }
      std::memcpy(&tiles[Sums][r][n], &sum, 4);
    }
  }
}

}  // namespace shoal::SHOAL_ISA

#include "isa/amx.h"
