#pragma once

#define SHOAL_QUAD_OFFSET 128

#include "avx512.h"

namespace shoal::SHOAL_ISA {

// In assembly, since around the intrinsics GCC copies every sum to another register and back.
inline Ints add_pairs(Ints sums, int32_t x, Ints weights) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(_mm512_set1_epi32(x)));
  return sums;
}

inline Ints add_quads(Ints sums, int32_t x, Ints weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(_mm512_set1_epi32(x)));
  return sums;
}

}  // namespace shoal::SHOAL_ISA
