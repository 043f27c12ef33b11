#pragma once

#define SHOAL_QUAD_OFFSET 0

#include <arm_neon.h>

#ifdef __clang__
SHOAL_BEGIN_TARGET("dotprod")
#else
SHOAL_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

#include "neon.h"

namespace shoal::SHOAL_ISA {

// In assembly, since Clang before 16 has the intrinsic only under a compiler flag.
inline Ints add_quads(Ints sums, int32_t x, Ints weights) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(vdupq_n_s32(x)));
  return sums;
}

}  // namespace shoal::SHOAL_ISA

#include "i8mm.h"
