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

inline Ints add_quads(Ints sums, int32_t x, Ints weights) {
  return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)vdupq_n_s32(x));
}

}  // namespace shoal::SHOAL_ISA
