#pragma once

#define SHOAL_QUAD_OFFSET 128
#define SHOAL_HAS_WINOGRAD

#include "avx512.h"

namespace shoal::SHOAL_ISA {

// In assembly, since around the intrinsics GCC copies every sum to another register and back.
inline Ints add_pairs(Ints sums, Ints x, Ints weights) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  return sums;
}

inline Ints add_pairs(Ints sums, int32_t x, Ints weights) {
  return add_pairs(sums, (Ints)_mm512_set1_epi32(x), weights);
}

// add_pairs(sums, a + b, c + d), where the additions are in int16.
inline Ints add_pairs_of_sums(Ints sums, Ints a, Ints b, Ints c, Ints d) {
  Ints left, right;
  asm("vpaddw %3, %4, %1; vpaddw %5, %6, %2; vpdpwssd %2, %1, %0"
      : "+v"(sums), "=&v"(left), "=&v"(right)
      : "v"(a), "v"(b), "v"(c), "v"(d));
  return sums;
}

inline Ints add_quads(Ints sums, int32_t x, Ints weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(_mm512_set1_epi32(x)));
  return sums;
}

// AMX, in assembly too: GCC's intrinsics don't tell it which memory they use.
inline void configure_tiles(const void* shapes) {
  asm volatile("ldtilecfg (%0)" ::"r"(shapes) : "memory");
}

inline void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
inline void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Tile>
inline void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
inline void store_tile(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(int64_t{64}), "i"(Tile) : "memory");
}

template <int Sums, int Rows, int Columns>
inline void multiply_tiles() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Rows), "i"(Columns));
}

}  // namespace shoal::SHOAL_ISA

#include "amx.h"
