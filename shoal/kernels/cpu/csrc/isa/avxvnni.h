#pragma once

#define SHOAL_QUAD_OFFSET 128

#include "avx2.h"

namespace shoal::SHOAL_ISA {

// Without the prefix, the assembler would choose AVX-512's encoding.
inline Ints add_pairs(Ints sums, int32_t x, Ints weights) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(_mm256_set1_epi32(x)));
  return sums;
}

inline Ints add_quads(Ints sums, int32_t x, Ints weights) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(_mm256_set1_epi32(x)));
  return sums;
}

}  // namespace shoal::SHOAL_ISA
