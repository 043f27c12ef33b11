#pragma once

#include <arm_neon.h>

#define SHOAL_PAIRS_APART

namespace shoal::SHOAL_ISA {

constexpr int kLanes = 4, kRegisters = 32;
using Vec = float32x4_t;
using Ints = int32x4_t;

inline Vec splat(float x) { return vdupq_n_f32(x); }
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }

inline Vec load_half(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

inline Ints load_bytes(const int8_t* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vld1_s8(from))));
}

inline Ints load_shorts(const uint16_t* from) {
  return (Ints)vmovl_u16(vld1_u16(from));
}

inline void store_half(uint16_t* to, Vec x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

inline Ints low_halves(Ints a, Ints b) { return (Ints)vuzp1q_s16((int16x8_t)a, (int16x8_t)b); }

inline Ints look_up_bytes(const int8_t* table, Ints places) {
  return (Ints)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)places);
}

inline Ints multiply_bytes(Ints a, Ints b, int which) {
  const uint16x8_t own = which ? (uint16x8_t)a >> 8 : (uint16x8_t)a & 255;
  return (Ints)((int16x8_t)own * ((int16x8_t)((uint16x8_t)b << (8 - 8 * which)) >> 8));
}

inline void interleave(const int16_t* first, const int16_t* second, Ints* out) {
  for (int i : {0, 4}) out[i / 4] = (Ints)vcombine_s16(vld1_s16(first + i), vld1_s16(second + i));
}

inline Ints add_pairs(Ints sums, int32_t x, Ints weights) {
  const int16x4_t pair = vreinterpret_s16_s32(vdup_n_s32(x));
  sums = vmlal_lane_s16(sums, vget_low_s16((int16x8_t)weights), pair, 0);
  return vmlal_high_lane_s16(sums, (int16x8_t)weights, pair, 1);
}

inline Ints add_half_quads(Ints sums, int32_t x, Ints weights) {
  const int8x16_t a = (int8x16_t)vdupq_n_s32(x), b = (int8x16_t)weights;
  const int16x8_t halves = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return (Ints)vaddq_s16((int16x8_t)sums, halves);
}

inline Ints join_halves(Ints sums, int32_t factors) {
  return vpaddlq_s16((int16x8_t)sums) * (factors >> 16);
}

}  // namespace shoal::SHOAL_ISA
