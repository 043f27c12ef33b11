// An encoder's attention, in which each token sees all of its own sequence. It needs no cache.
#pragma once

#include "tile.h"

namespace shoal::SHOAL_ISA {

// One head of one sequence, copied with its padding into the thread's working memory.
class EncoderHead {
 public:
  // A token's key and value are each `stride` after the last's.
  EncoderHead(const float* keys, const float* values, int64_t stride, int64_t length, int64_t dim)
      : length_(length),
        dim_(dim),
        padded_length_(round_up(length, kWidth)),
        padded_dim_(round_up(dim, kWidth)),
        keys_(scratch((dim + padded_dim_ + kMaxTileRows) * padded_length_)),
        values_(keys_ + dim * padded_length_),
        weights_(values_ + padded_dim_ * padded_length_) {
    for (int64_t p = 0; p < padded_length_; ++p) {
      float* column = keys_ + p / kWidth * kWidth * dim + p % kWidth;
      for (int64_t d = 0; d < dim; ++d) column[d * kWidth] = p < length ? keys[p * stride + d] : 0;
    }
    for (int64_t p = 0; p < length; ++p) {
      for (int64_t d = 0; d < padded_dim_; d += kLanes) {
        store(values_ + p * padded_dim_ + d, load_some(values + p * stride + d, dim - d));
      }
    }
  }

  template <int Rows>
  void attend(const float* queries, int64_t stride, float scale, float* out, int64_t out_stride) {
    for (int64_t p = 0; p < length_; p += kWidth) {
      multiply<Rows>(queries, stride, dim_, keys_ + p * dim_, kWidth, [&](int r, int64_t i, Vec x) {
        store(weights_ + r * padded_length_ + p + i, x);
      });
    }
    float totals[Rows];
    const int64_t end = round_up(length_, kLanes);
    for (int r = 0; r < Rows; ++r) {
      float* own = weights_ + r * padded_length_;
      std::fill(own + length_, own + end, -kInfinity);
      totals[r] = exponentiate(own, end, largest(own, end), scale, own);
    }
    for (int64_t d = 0; d < dim_; d += kWidth) {
      const auto put = [&](int r, int64_t i, Vec sum) {
        store_some(out + r * out_stride + d + i, dim_ - d - i, sum / splat(totals[r]));
      };
      multiply<Rows>(weights_, padded_length_, length_, values_ + d, padded_dim_, put);
    }
  }

 private:
  static constexpr int64_t kWidth = 2 * kLanes;  // of a tile

  // Calls put(row, column, sums) for each vector of a[Rows, depth] @ b[depth, kWidth].
  template <int Rows, class Put>
  static SHOAL_INLINE void multiply(const float* a, int64_t a_stride, int64_t depth, const float* b,
                                    int64_t b_stride, Put put) {
    Tile<Rows, Vec, 2> tile;
    tile.clear();
    tile.accumulate(a, a_stride, depth, [&](int64_t k, Vec* row) SHOAL_INLINE {
      row[0] = load(b + k * b_stride), row[1] = load(b + k * b_stride + kLanes);
    });
    tile.each([&](int r, int v, Vec sum) SHOAL_INLINE { put(r, v * kLanes, sum); });
  }

  const int64_t length_, dim_, padded_length_, padded_dim_;
  // [padded_length / kWidth, dim, kWidth], [length, padded_dim] and [rows, padded_length].
  float *const keys_, *const values_, *const weights_;
};

// out[tokens, heads, dim], from qkv[tokens, 3, heads, dim].
inline void encoder_attention(Pool& pool, const float* qkv, const int32_t* starts, float* out,
                              int64_t sequences, int64_t heads, int64_t dim, float scale) {
  constexpr int64_t kTaskRows = 64 * kMaxTileRows;  // enough to repay copying the head
  std::vector<std::pair<int64_t, int64_t>> runs;    // a sequence, and a first token
  for (int64_t s = 0; s < sequences; ++s) {
    for (int64_t t = starts[s]; t < starts[s + 1]; t += kTaskRows) runs.emplace_back(s, t);
  }
  const int64_t width = heads * dim, stride = 3 * width;
  pool.run(runs.size() * heads, [&](int64_t task) {
    const int64_t sequence = runs[task / heads].first, first = runs[task / heads].second;
    const int64_t start = starts[sequence], end = starts[sequence + 1], column = task % heads * dim;
    const float* keys = qkv + start * stride + width + column;
    EncoderHead head(keys, keys + width, stride, end - start, dim);
    for (int64_t t = first; t < std::min(end, first + kTaskRows); t += kMaxTileRows) {
      with_constant_rows(std::min<int64_t>(end - t, kMaxTileRows), [&](auto rows) {
        float* results = out + t * width + column;
        head.template attend<rows()>(qkv + t * stride + column, stride, scale, results, width);
      });
    }
  });
}

}  // namespace shoal::SHOAL_ISA
