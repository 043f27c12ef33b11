// The matrix unit of planes.h, on AMX's tiles. The including header gives their instructions.
#pragma once

#define SHOAL_HAS_MATRIX_UNIT

namespace shoal::SHOAL_ISA {

constexpr int64_t kMatrixRows = 16, kMatrixDepth = 64;

// Two steps of one plane. A tile's row is a step.
inline void store_plane(int8_t* to, Ints first, Ints second) {
  std::memcpy(to, &first, sizeof first);
  std::memcpy(to + sizeof first, &second, sizeof second);
}

// Holds the calling thread's tiles for as long as it lives.
struct MatrixUnit {
  MatrixUnit() {
    alignas(64) static constexpr struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    configure_tiles(&kShapes);
  }
  ~MatrixUnit() { release_tiles(); }

  // sums[kMatrixRows] = x[kMatrixRows, depth] @ weights[depth, kLanes]. `stride` is in bytes.
  void multiply(const int8_t* x, int64_t stride, const int8_t* weights, int64_t depth,
                Ints* sums) const {
    enum { kHighs, kMixed, kLows, kXHigh, kXLow, kWeightsHigh, kWeightsLow };
    zero_tile<kHighs>(), zero_tile<kMixed>(), zero_tile<kLows>();
    for (int64_t k = 0; k < depth; k += kMatrixDepth) {
      load_tile<kXHigh>(x + 2 * k, stride);
      load_tile<kWeightsLow>(weights + (2 * k + kMatrixDepth) * kLanes, 64);
      multiply_tiles<kMixed, kXHigh, kWeightsLow>();
      load_tile<kWeightsHigh>(weights + 2 * k * kLanes, 64);
      multiply_tiles<kHighs, kXHigh, kWeightsHigh>();
      load_tile<kXLow>(x + 2 * k + kMatrixDepth, stride);
      multiply_tiles<kLows, kXLow, kWeightsLow>();
      multiply_tiles<kMixed, kXLow, kWeightsHigh>();
    }
    // Unsigned, since a part may overflow, though the whole can't.
    typedef uint32_t Words __attribute__((vector_size(64)));
    Words highs[kMatrixRows], mixed[kMatrixRows], lows[kMatrixRows];
    store_tile<kHighs>(highs), store_tile<kLows>(lows), store_tile<kMixed>(mixed);
    for (int r = 0; r < kMatrixRows; ++r) {
      sums[r] = (Ints)((highs[r] << 16) + (mixed[r] << 8) + lows[r]);
    }
  }
};

}  // namespace shoal::SHOAL_ISA
