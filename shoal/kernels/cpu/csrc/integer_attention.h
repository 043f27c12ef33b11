// Attention over an int16 cache, with both of its products in integers.
//
// A query is rounded as a key is. The softmax's weights are rounded in blocks at absolute positions,
// and each block is summed exactly. So chunks and pages change no bit here either.
#pragma once

#include "attention.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t kBlockPositions = 64;
// Of a block's weights. Times the largest value, it is within int32, with a margin for the rounding.
constexpr float kMostWeightSum = 131000;

// scores[Rows, length] = queries @ keys, times each key's scale. The queries are [head_dim / 2, Rows]
// pairs. Vectors overhang as in Context::score.
template <int Rows>
void score_integers(const Context<int16_t>& context, const int32_t* queries, float* scores,
                    int64_t scores_stride) {
  constexpr int kVectors = Tile<Rows>::kVectors;
  const Pages<int16_t>& pages = context.pages;
  const int64_t page_size = pages.page_size, last_page = (context.length - 1) / page_size;
  for (int64_t page = context.first_page, place = 0; page * page_size + place < context.length;) {
    const int16_t *keys[kVectors], *ahead[kVectors];
    const float* scales[kVectors];
    int64_t starts[kVectors];
    SHOAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t id = context.page_ids[std::min(page, last_page)];
      const int64_t later = context.page_ids[std::min(page + context.kPagesAhead, last_page)];
      keys[v] = pages.keys(id, context.head) + 2 * place;
      ahead[v] = pages.keys(later, context.head) + 2 * place;
      scales[v] = pages.all_key_scales + pages.row(id, context.head) + place;
      starts[v] = page * page_size + place;
      if ((place += kLanes) >= page_size) place = 0, ++page;
    }
    Tile<Rows, Ints> tile;
    tile.clear();
    const int32_t *query = queries, *const end = queries + pages.head_dim / 2 * Rows;
    int64_t offset = 0;
    do {
      Ints pairs[kVectors];
      SHOAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes % 16 == 0) __builtin_prefetch(ahead[v] + offset);
        pairs[v] = load_pairs(keys[v] + offset);
      }
      tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
        sum = add_pairs(sum, load<int32_t>(query + r), pairs[v]);
      });
      // Hidden from the compiler, which would otherwise advance eight pointers, and spill them.
      asm("" : "=r"(offset) : "0"(offset + 2 * page_size));
    } while ((query += Rows) < end);
    tile.each([&](int r, int v, Ints sum) SHOAL_INLINE {
      store(scores + r * scores_stride + starts[v], to_floats(sum) * load(scales[v]));
    });
  }
}

// 2^x for x <= 0, to 3 parts in a million: enough for what is then rounded to 15 bits. Exactly 0
// from -127 down.
SHOAL_INLINE inline Vec rough_exp2(Vec x) {
  const Vec shifter = splat(0x1.8p23f + 127);  // adding it leaves a float's exponent in the low bits
  const Vec clamped = max(splat(-127), x), shifted = clamped + shifter;
  const Vec fraction = clamped - (shifted - shifter);
  Vec series = splat(0.00958284f);
  SHOAL_UNROLL
  for (float term : {0.05590646f, 0.24024099f, 0.69312419f, 1.f}) {
    series = fma(series, fraction, splat(term));
  }
  return series * (Vec)((Bits)shifted << 23);
}

// Turns a row's scores into weights, and returns their sum. Each is multiplied by its value's scale
// and rounded, where units[block] is the worth of 1. `bounds` is room for two vectors a block.
inline float round_weights(float* scores, float peak, float scale, const float* value_scales,
                           int64_t low, int64_t high, int16_t* out, float* units, float* bounds) {
  const Vec to_exponent = splat(scale * 1.44269504f);
  Vec total = splat(0);
  for (int64_t first = low; first < high; first += kBlockPositions) {
    Vec sum = splat(0), most = splat(0);
    SHOAL_UNROLL
    for (int64_t i = first; i < first + kBlockPositions; i += kLanes) {
      const Vec weight = rough_exp2((load(scores + i) - peak) * to_exponent);
      // A position that the row doesn't see may have any scale, even NaN.
      const Vec scaled = weight == 0 ? weight : weight * load(value_scales + i);
      store(scores + i, scaled), total += weight, sum += scaled, most = max(scaled, most);
    }
    store(bounds + first / kBlockPositions * 2 * kLanes, sum);
    store(bounds + (first / kBlockPositions * 2 + 1) * kLanes, most);
  }
  // In passes of their own, so that no block waits for its own unit.
  for (int64_t block = low / kBlockPositions; block < high / kBlockPositions; ++block) {
    const Vec sum = load(bounds + 2 * block * kLanes), most = load(bounds + (2 * block + 1) * kLanes);
    const float least = std::max(fold(most, max) * (1.f / 32767), 1e-37f);
    // In this order, std::max keeps a NaN.
    units[block] = std::max(sum_lanes(sum) * (1 / kMostWeightSum), least);
  }
  for (int64_t first = low; first < high; first += kBlockPositions) {
    const Vec factor = splat(1 / units[first / kBlockPositions]);
    SHOAL_UNROLL
    for (int64_t i = first; i < first + kBlockPositions; i += kLanes) {
      write_rounded(load(scores + i) * factor, kLanes, out + i);
    }
  }
  return sum_lanes(total);
}

// The rounded weights of a tile's rows.
struct RoundedWeights {
  const int16_t* integers;  // [Rows, stride]
  const float* units;       // [Rows, stride / kBlockPositions]
  int64_t stride;
};

// mixed[Rows, head_dim] += weights @ values, over the positions from `first` up to `end`, which lie
// in one block. Each two vectors of a row of `mixed` are in the order that `interleave` gives.
template <int Rows>
void mix_integers(const Context<int16_t>& context, RoundedWeights weights, int64_t first,
                  int64_t end, float* mixed, int64_t mixed_stride) {
  constexpr int kVectors = Tile<Rows>::kVectors;
  const Pages<int16_t>& pages = context.pages;
  const int64_t page_size = pages.page_size, head_dim = pages.head_dim;
  struct Run {
    const int16_t* values;
    int64_t ahead, end;  // from there to what to prefetch; and the position after its last
  } runs[kBlockPositions];
  const int64_t last_page = (context.length - 1) / page_size;
  Run* run = runs;
  for (int64_t page = first / page_size, p = first; p < end; p = run++->end, ++page) {
    const int64_t later = context.page_ids[std::min(page + context.kPagesAhead, last_page)];
    const int16_t* own = pages.values(context.page_ids[page], context.head);
    *run = {own + (p - page * page_size) * head_dim, pages.values(later, context.head) - own,
            std::min(end, (page + 1) * page_size)};
  }
  for (int64_t d = 0; d < head_dim; d += kVectors * kLanes) {
    Tile<Rows, Ints> tile;
    tile.clear();
    run = runs;
    for (int64_t p = first; p < end; ++run) {
      const int16_t* values = run->values + d;
      const int64_t ahead = run->ahead, stop = run->end;
      const auto add = [&](const int16_t* second, auto weights_at) SHOAL_INLINE {
        Ints pairs[kVectors];
        SHOAL_UNROLL
        for (int v = 0; v < kVectors; v += 2) {
          if (v * kLanes % 32 == 0) {
            __builtin_prefetch(values + ahead + v * kLanes);
            __builtin_prefetch(second + ahead + v * kLanes);
          }
          interleave(values + v * kLanes, second + v * kLanes, pairs + v);
        }
        tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
          sum = add_pairs(sum, weights_at(weights.integers + r * weights.stride + p), pairs[v]);
        });
      };
      for (; p + 2 <= stop; p += 2, values += 2 * head_dim) {
        add(values + head_dim, [](const int16_t* two) { return load<int32_t>(two); });
      }
      if (p < stop) add(values, [](const int16_t* one) { return int32_t{*one}; }), ++p;
    }
    tile.each([&](int r, int v, Ints sum) SHOAL_INLINE {
      float* to = mixed + r * mixed_stride + d + v * kLanes;
      const float unit = weights.units[(r * weights.stride + first) / kBlockPositions];
      store(to, fma(to_floats(sum), splat(unit), load(to)));
    });
  }
}

// In place of attention.h's, for this cache.
template <int Rows>
void attend(const Context<int16_t>& context, const float* queries, const Row* rows, Scoring scoring,
            float* out) {
  const Pages<int16_t>& pages = context.pages;
  const int64_t head_dim = pages.head_dim, width = round_up(head_dim, kOverhang);
  const int64_t first = context.first_page * pages.page_size, length = context.length;
  const int64_t low = first / kBlockPositions * kBlockPositions;
  const int64_t high = round_up(length, kBlockPositions), stride = high + kBlockPositions;
  float* mixed = scratch(Rows * (2 * width + 2 * stride) + 2 * stride);
  float *scores = mixed + 2 * Rows * width, *value_scales = scores + Rows * stride;
  float *bounds = value_scales + stride, *units = bounds + stride + Rows * stride / 2;
  int32_t* rounded_queries = reinterpret_cast<int32_t*>(mixed + Rows * width);
  int16_t* weights = reinterpret_cast<int16_t*>(bounds + stride);

  for (int r = 0; r < Rows; ++r) {
    for (int64_t d = 0; d < head_dim; d += 16) {
      __builtin_prefetch(queries + rows[r].offset + d);
      __builtin_prefetch(out + rows[r].offset + d, 1);
    }
  }
  float query_units[Rows], totals[Rows];
  for (int r = 0; r < Rows; ++r) {
    int16_t* own = reinterpret_cast<int16_t*>(mixed);
    query_units[r] = round_block(queries + rows[r].offset, head_dim, kKeyFit, own);
    for (int64_t d = 0; d < head_dim; d += 2) {
      std::memcpy(rounded_queries + d / 2 * Rows + r, own + d, 4);
    }
  }
  score_integers<Rows>(context, rounded_queries, scores, stride);

  for (int64_t page = context.first_page; page * pages.page_size < length; ++page) {
    const float* own = pages.all_value_scales + pages.row(context.page_ids[page], context.head);
    for (int64_t i = 0; i < pages.page_size && page * pages.page_size + i < length; i += kLanes) {
      store(value_scales + page * pages.page_size + i, load(own + i));
    }
  }
  for (int r = 0; r < Rows; ++r) {
    float* own = scores + r * stride;
    const Scoring for_integers{scoring.scale * query_units[r], scoring.cap, scoring.block};
    const float scale = mask(own, low, high, rows[r], for_integers);
    const float peak = largest(own + low, high - low);
    totals[r] = rows[r].sink_weight(peak * scale) +
                round_weights(own, peak, scale, value_scales, low, high, weights + r * stride,
                              units + r * stride / kBlockPositions, bounds);
  }

  std::fill_n(mixed, Rows * width, 0.f);
  for (int64_t start = low; start < length; start += kBlockPositions) {
    mix_integers<Rows>(context, {weights, units, stride}, std::max(start, first),
                       std::min(start + kBlockPositions, length), mixed, width);
  }
  for (int r = 0; r < Rows; ++r) {
    float* in_order = mixed + Rows * width;  // the queries are done with
    for (int64_t d = 0; d < head_dim; d += 4) {  // which `interleave` keeps together
      std::copy_n(mixed + r * width + interleaved_place(d), 4, in_order + d);
    }
    for (int64_t d = 0; d < head_dim; d += kLanes) {
      store_some(out + rows[r].offset + d, head_dim - d, load(in_order + d) / splat(totals[r]));
    }
  }
}

}  // namespace shoal::SHOAL_ISA
