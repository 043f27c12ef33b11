// One layer's KV pages, and the kernel that fills them.
#pragma once

#include "fp8.h"
#include "norm.h"
#include "rounding.h"

namespace shoal::SHOAL_ISA {

// A cache holds fp16 (uint16_t), e4m3 (uint8_t), int8 or int16. All but fp16 have a scale for each
// token's head.
template <class Code>
constexpr bool kIsScaled = !std::is_same_v<Code, uint16_t>;

// For int16. A query is fitted as a key is, which keeps their product within int32.
constexpr Fit kKeyFit{32767, 46300, 0x7fffffff}, kValueFit{16383, kInfinity, 0x7fffffff};

SHOAL_INLINE inline Vec widen(const uint16_t* from) { return load_half(from); }
SHOAL_INLINE inline Vec widen(const int8_t* from) { return to_floats(load_bytes(from)); }
SHOAL_INLINE inline Vec widen(const uint8_t* from) {
  return decode_fp8((Bits)load_bytes(reinterpret_cast<const int8_t*>(from)), 0);
}

// Keys are transposed within a page, so that attention's vectors run across positions. In int16,
// each two of a key's values stay together. Attention reads whole vectors and drops the lanes it
// doesn't need: all arrays must be followed by 128 readable bytes.
template <class Code>
struct Pages {
  Code* all_keys;                            // [pages, kv_heads, head_dim, page_size]
  Code* all_values;                          // [pages, kv_heads, page_size, head_dim]
  float *all_key_scales, *all_value_scales;  // [pages, kv_heads, page_size], or null
  int64_t kv_heads, head_dim, page_size;
  int64_t page_stride, scales_stride;  // since a page may have room for more than these heads

  int64_t row(int64_t page, int64_t head) const { return page * scales_stride + head * page_size; }
  int64_t offset(int64_t page, int64_t head) const {
    return page * page_stride + head * page_size * head_dim;
  }
  Code* keys(int64_t page, int64_t head) const { return all_keys + offset(page, head); }
  Code* values(int64_t page, int64_t head) const { return all_values + offset(page, head); }
};

// Turns each pair (i, i + rotary / 2). `angles` holds the cosines, then the sines.
inline void rotate(const float* head, const float* angles, int64_t rotary, float* out) {
  const int64_t half = rotary / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    const Vec a = load_some(head + i, left), b = load_some(head + half + i, left);
    const Vec cos = load_some(angles + i, left), sin = load_some(angles + half + i, left);
    store_some(out + i, left, a * cos - b * sin);
    store_some(out + half + i, left, b * cos + a * sin);
  }
}

// Saturates: an infinite value would turn the zero weight of a masked position into NaN.
inline void narrow(const float* from, int64_t size, uint16_t* to, int64_t to_stride) {
  for (int64_t i = 0; i < size; i += kLanes) {
    uint16_t halves[kLanes];
    store_half(halves, max(splat(-65504), min(splat(65504), load_some(from + i, size - i))));
    if (to_stride == 1 && i + kLanes <= size) std::memcpy(to + i, halves, sizeof halves);
    else for (int64_t j = 0; j < kLanes && i + j < size; ++j) to[(i + j) * to_stride] = halves[j];
  }
}

// Writes one token's head, and for bytes also scales[row], which is NaN if a value isn't finite.
template <class Code>
void encode(const float* from, int64_t size, Code* to, int64_t to_stride, float* scales,
            int64_t row) {
  if constexpr (kIsScaled<Code>) {
    constexpr bool kIsInt8 = std::is_signed_v<Code>;
    const float unit = largest_size(from, size) / (kIsInt8 ? 127 : 448);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec x = load_some(from + i, size - i) / splat(unit);
      const Bits codes = kIsInt8 ? (Bits)(x + kShifter) : encode_fp8(x);
      for (int64_t j = 0; j < kLanes && i + j < size; ++j) to[(i + j) * to_stride] = codes[j];
    }
    scales[row] = unit;
  } else {
    narrow(from, size, to, to_stride);
  }
}

// Each of these two stores one head of one token. `spare` is room for a head.
template <class Code>
void store_key(const Pages<Code>& pages, int64_t slot, int64_t head, const float* key, float* spare) {
  const int64_t size = pages.head_dim, page_size = pages.page_size;
  const int64_t page = slot / page_size, place = slot % page_size;
  const int64_t row = pages.row(page, head) + place;
  Code* keys = pages.keys(page, head);
  if constexpr (std::is_same_v<Code, int16_t>) {
    int16_t* rounded = reinterpret_cast<int16_t*>(spare);
    pages.all_key_scales[row] = round_block(key, size, kKeyFit, rounded);
    for (int64_t d = 0; d < size; d += 2) {
      std::memcpy(keys + d * page_size + 2 * place, rounded + d, 4);
    }
  } else {
    encode(key, size, keys + place, page_size, pages.all_key_scales, row);
  }
}

template <class Code>
void store_value(const Pages<Code>& pages, int64_t slot, int64_t head, const float* value,
                 float* spare) {
  const int64_t size = pages.head_dim, page = slot / pages.page_size, place = slot % pages.page_size;
  const int64_t row = pages.row(page, head) + place;
  Code* values = pages.values(page, head) + place * size;
  if constexpr (std::is_same_v<Code, int16_t>) {
    int16_t* rounded = reinterpret_cast<int16_t*>(spare);
    pages.all_value_scales[row] = round_block(value, size, kValueFit, rounded);
    std::memcpy(values, rounded, 2 * size);
  } else {
    encode(value, size, values, 1, pages.all_value_scales, row);
  }
}

constexpr int64_t kTokensInATask = 16;

// Rotated queries go to `out`, and rotated keys and plain values to each token's slot. Only a head's
// first `rotary` dimensions turn. With norm_weights[2, head_dim], the queries' and the keys', each
// head is normalised first. query_gains[positions] may be null too, and so may keys and values.
template <class Code>
void rotate_and_store(Pool& pool, Strided queries, Strided keys, Strided values,
                      const float* rope_table, const float* norm_weights, const float* query_gains,
                      const int32_t* positions, const int32_t* slots, float* out, Pages<Code> pages,
                      int64_t tokens, int64_t heads, int64_t head_dim, int64_t rotary,
                      bool normalises_values, float epsilon) {
  const auto turn = [&](Strided from, int64_t token, int64_t h, bool is_key, float* to) {
    const float* head = from.at(token, h);
    if (norm_weights) rms_norm(head, norm_weights + is_key * head_dim, head_dim, epsilon, to);
    else std::copy(head + rotary, head + head_dim, to + rotary);
    rotate(norm_weights ? to : head, rope_table + positions[token] * rotary, rotary, to);
  };
  const auto prefetch = [&](const float* head) {
    for (int64_t d = 0; d < head_dim; d += 16) __builtin_prefetch(head + d);
  };
  // By head first, as attention's tasks are, so that a thread mostly reads there what it wrote here.
  const int64_t kv_heads = pages.kv_heads, runs = ceil_div(tokens, kTokensInATask);
  pool.run(kv_heads * runs, [&](int64_t task) {
    const int64_t h = task / runs, first = task % runs * kTokensInATask;
    const int64_t end = std::min(first + kTokensInATask, tokens);
    const int64_t first_query = heads * h / kv_heads, end_query = heads * (h + 1) / kv_heads;
    for (int64_t token = first; token < end; ++token) {
      for (int64_t q = first_query; q < end_query; ++q) prefetch(queries.at(token, q));
      if (keys.data) prefetch(keys.at(token, h)), prefetch(values.at(token, h));
    }
    float *head = scratch(2 * head_dim), *spare = head + head_dim;
    for (int64_t token = first; token < end; ++token) {
      for (int64_t q = first_query; q < end_query; ++q) {
        float* query = out + (token * heads + q) * head_dim;
        turn(queries, token, q, false, query);
        if (!query_gains) continue;
        for (int64_t d = 0; d < head_dim; ++d) query[d] *= query_gains[positions[token]];
      }
      if (!keys.data) continue;
      turn(keys, token, h, true, head);
      store_key(pages, slots[token], h, head, spare);
      if (normalises_values) rms_norm(values.at(token, h), nullptr, head_dim, epsilon, head);
      store_value(pages, slots[token], h, normalises_values ? head : values.at(token, h), spare);
    }
  });
}

}  // namespace shoal::SHOAL_ISA
