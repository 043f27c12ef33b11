#pragma once

#include <arm_neon.h>

namespace shoal::SHOAL_ISA {

constexpr int kLanes = 4, kRegisters = 32;
using Vec = float32x4_t;

inline Vec splat(float x) { return vdupq_n_f32(x); }
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

inline Vec load_half(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

inline void store_half(uint16_t* to, Vec x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

inline Vec multiply_pairs(Vec a, Vec b) {
  return (Vec)vpaddlq_s16(vmulq_s16((int16x8_t)a, (int16x8_t)b));
}

}  // namespace shoal::SHOAL_ISA
