// The matrix unit of planes.h, on smmla: two rows of eight bytes, times two columns.
#pragma once

#define SHOAL_HAS_MATRIX_UNIT

#ifdef __clang__
#define SHOAL_I8MM __attribute__((target("dotprod,i8mm")))
#else
#define SHOAL_I8MM __attribute__((target("arch=armv8.2-a+dotprod+i8mm")))
#endif

namespace shoal::SHOAL_ISA {

constexpr int64_t kMatrixRows = 4, kMatrixDepth = 8;

// Two steps of one plane, as each column's eight bytes in turn.
inline void store_plane(int8_t* to, Ints first, Ints second) {
  const int16x8_t a = (int16x8_t)first, b = (int16x8_t)second;
  const int16x4x4_t pairs{{vget_low_s16(a), vget_high_s16(a), vget_low_s16(b), vget_high_s16(b)}};
  vst4_s16(reinterpret_cast<int16_t*>(to), pairs);
}

struct MatrixUnit {
  // sums[kMatrixRows] = x[kMatrixRows, depth] @ weights[depth, kLanes]. `stride` is in bytes.
  SHOAL_I8MM void multiply(const int8_t* x, int64_t stride, const int8_t* weights, int64_t depth,
                           Ints* sums) const {
    // smmla's two rows are one row's high and low bytes. The four operands of weights are the high
    // bytes of each two columns, and then the low.
    uint32x4_t parts[kMatrixRows][4] = {};
    for (int64_t k = 0; k < depth; k += kMatrixDepth) {
      _Pragma("GCC unroll 16")
      for (int i = 0; i < kMatrixRows * 4; ++i) {
        const int8x16_t row = vld1q_s8(x + i / 4 * stride + 2 * k);
        const int8x16_t columns = vld1q_s8(weights + 2 * k * kLanes + i % 4 * 16);
        asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(parts[i / 4][i % 4]) : "w"(row), "w"(columns));
      }
    }
    _Pragma("GCC unroll 4")
    for (int r = 0; r < kMatrixRows; ++r) {
      const uint64x2_t left = (uint64x2_t)((parts[r][0] << 8) + parts[r][2]);
      const uint64x2_t right = (uint64x2_t)((parts[r][1] << 8) + parts[r][3]);
      const uint32x4_t highs = (uint32x4_t)vzip1q_u64(left, right);
      sums[r] = (Ints)((highs << 8) + (uint32x4_t)vzip2q_u64(left, right));
    }
  }
};

}  // namespace shoal::SHOAL_ISA
