// Attention over an int16 cache, with both of its products in integers.
//
// A query is rounded as a key is. The softmax's weights are rounded in blocks at absolute positions,
// and each block is summed exactly. So chunks and pages change no bit here either.
#pragma once

#include "attention.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t kBlockPositions = 64, kPagesAhead = 4;
// Of a block's weights. Times the largest value, it is within int32, with a margin for the rounding.
constexpr float kMostWeightSum = 131000;

// scores[Rows, length] = queries[Rows, head_dim] @ keys, times each key's scale. It also gathers the
// values' scales. Vectors overhang as in Context::score.
template <int Rows, bool Prefetches>
void score_integers(const Context<int16_t>& context, const int16_t* queries, float* scores,
                    int64_t scores_stride, float* value_scales) {
  constexpr int kVectors = Tile<Rows>::kVectors;
  const Pages<int16_t> pages = context.pages;
  const int64_t page_size = pages.page_size, last_page = context.last_page();
  const int64_t head_dim = pages.head_dim;
  for (int64_t page = context.first_page, place = 0; page * page_size + place < context.length;) {
    const int16_t *keys[kVectors], *ahead[kVectors];
    int64_t scale_rows[kVectors], starts[kVectors];
    SHOAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t id = context.page_ids[std::min(page, last_page)];
      keys[v] = pages.keys(id, context.head) + 2 * place;
      ahead[v] = context.keys_or_later(page + kPagesAhead, last_page) + 2 * place;
      scale_rows[v] = pages.row(id, context.head) + place;
      __builtin_prefetch(pages.all_key_scales + scale_rows[v]);
      __builtin_prefetch(pages.all_value_scales + scale_rows[v]);
      starts[v] = page * page_size + place;
      if ((place += kLanes) >= page_size) place = 0, ++page;
    }
    Tile<Rows, Ints> tile;
    tile.clear();
    const int16_t *query = queries, *const end = queries + head_dim;
    int64_t offset = 0;
    do {
      Ints pairs[kVectors];
      SHOAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (Prefetches && v * kLanes % 16 == 0) __builtin_prefetch(ahead[v] + offset);
        pairs[v] = load_pairs(keys[v] + offset);
      }
      tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
        sum = add_pairs(sum, load<int32_t>(query + r * head_dim), pairs[v]);
      });
      // Hidden from the compiler, which would otherwise advance eight pointers, and spill them.
      asm("" : "=r"(offset) : "0"(offset + 2 * page_size));
    } while ((query += 2) < end);
    SHOAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec scales = load(pages.all_key_scales + scale_rows[v]);
      store(value_scales + starts[v], load(pages.all_value_scales + scale_rows[v]));
      SHOAL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        store(scores + r * scores_stride + starts[v], to_floats(tile.sums[r][v]) * scales);
      }
    }
  }
}

// 2^x for x <= 0, to 3 parts in a million: enough for what is then rounded to 15 bits. Exactly 0
// from -127 down.
SHOAL_INLINE inline Vec rough_exp2(Vec x) {
  const Vec shifter = splat(kShifter + 127);  // adding it leaves a float's exponent in the low bits
  const Vec clamped = max(splat(-127), x), shifted = clamped + shifter;
  const Vec fraction = clamped - (shifted - shifter);
  Vec series = splat(0.00958284f);
  SHOAL_UNROLL
  for (float term : {0.05590646f, 0.24024099f, 0.69312419f, 1.f}) {
    series = fma(series, fraction, splat(term));
  }
  return series * (Vec)((Bits)shifted << 23);
}

// Turns a row's scores into weights, and returns their sum. Each is then multiplied by its value's
// scale, and each block of those leaves a vector of sums and one of maxima.
inline float weigh(float* scores, float peak, float scale, const float* value_scales, int64_t size,
                   Vec* sums, Vec* maxima) {
  const Vec to_exponent = splat(scale * kLog2E);
  Vec total = splat(0);
  for (int64_t first = 0; first < size; first += kBlockPositions) {
    Vec sum, most;
    SHOAL_UNROLL
    for (int64_t i = 0; i < kBlockPositions; i += kLanes) {
      const Vec weight = rough_exp2((load(scores + first + i) - peak) * to_exponent);
      // A position that the row doesn't see may have any scale, even NaN.
      const Vec scaled = weight == 0 ? weight : weight * load(value_scales + first + i);
      store(scores + first + i, scaled), total += weight;
      sum = i ? sum + scaled : scaled, most = i ? max(scaled, most) : scaled;
    }
    *sums++ = sum, *maxima++ = most;
  }
  return sum_lanes(total);
}

// For each of so many blocks of weights, the worth of 1 once they are rounded, and its inverse.
inline void choose_units(const Vec* sums, const Vec* maxima, int64_t blocks, float* units,
                         float* factors) {
  for (int64_t b = 0; b < blocks; b += kLanes) {
    const Vec least = max(splat(1e-37f), fold_each(maxima + b, max) * (1.f / 32767));
    // In this order, max keeps a NaN.
    const Vec unit = max(least, fold_each(sums + b, add) * (1 / kMostWeightSum));
    store(units + b, unit), store(factors + b, 1 / unit);
  }
}

// One block of rounded weights, for a tile's rows.
struct RoundedWeights {
  const int16_t* integers;  // [Rows, kBlockPositions]
  const float* units;       // a row's lies at row * blocks
  int64_t blocks;
};

// mixed[Rows, head_dim] += weights @ values, over the positions from `first` up to `end`, which lie
// in one block. Each two vectors of a row of `mixed` are in the order that `interleave` gives.
template <int Rows, bool Prefetches>
void mix_integers(const Context<int16_t>& context, RoundedWeights weights, int64_t first,
                  int64_t end, float* mixed, int64_t mixed_stride) {
  constexpr int kVectors = Tile<Rows>::kVectors;
  const Pages<int16_t>& pages = context.pages;
  const int64_t page_size = pages.page_size, head_dim = pages.head_dim;
  struct Run {
    const int16_t* values;
    int64_t ahead, end;  // from there to what to prefetch; and the position after its last
  } runs[kBlockPositions];
  const int64_t last_page = context.last_page();
  const int64_t block_start = first / kBlockPositions * kBlockPositions;
  Run* run = runs;
  for (int64_t page = first / page_size, p = first; p < end; p = run++->end, ++page) {
    const int16_t* own = pages.values(context.page_ids[page], context.head);
    const int64_t ahead = context.values_or_later(page + kPagesAhead, last_page) - own;
    *run = {own + (p - page * page_size) * head_dim, ahead, std::min(end, (page + 1) * page_size)};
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
          if (Prefetches && v * kLanes % 32 == 0) {
            __builtin_prefetch(values + ahead + v * kLanes);
            __builtin_prefetch(second + ahead + v * kLanes);
          }
          interleave(values + v * kLanes, second + v * kLanes, pairs + v);
        }
        tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
          const int16_t* own = weights.integers + r * kBlockPositions + (p - block_start);
          sum = add_pairs(sum, weights_at(own), pairs[v]);
        });
      };
      for (; p + 2 <= stop; p += 2, values += 2 * head_dim) {
        add(values + head_dim, [](const int16_t* two) { return load<int32_t>(two); });
      }
      if (p < stop) add(values, [](const int16_t* one) { return int32_t{*one}; }), ++p;
    }
    tile.each([&](int r, int v, Ints sum) SHOAL_INLINE {
      float* to = mixed + r * mixed_stride + d + v * kLanes;
      const float unit = weights.units[r * weights.blocks];
      store(to, fma(to_floats(sum), splat(unit), load(to)));
    });
  }
}

constexpr int64_t second_interleaved_place(int64_t i) { return interleaved_place(kLanes + i); }

// In place of attention.h's, for this cache.
template <int Rows>
void attend(const Context<int16_t>& context, const float* queries, const Row* rows, Scoring scoring,
            float* out) {
  const Pages<int16_t>& pages = context.pages;
  const int64_t head_dim = pages.head_dim, width = round_up(head_dim, kOverhang);
  const int64_t first = context.first_page * pages.page_size, length = context.length;
  const int64_t low = first / kBlockPositions * kBlockPositions;
  const int64_t high = round_up(length, kBlockPositions);
  const int64_t stride = high + kBlockPositions + 16;  // an odd number of cache lines
  const int64_t blocks = (high - low) / kBlockPositions, room = round_up(Rows * blocks, kLanes);
  float* mixed = scratch(Rows * width + (Rows + 1) * stride + 2 * room * (kLanes + 1));
  float *scores = mixed + Rows * width, *value_scales = scores + Rows * stride;
  Vec *sums = reinterpret_cast<Vec*>(value_scales + stride), *maxima = sums + room;
  float *units = reinterpret_cast<float*>(maxima + room), *factors = units + room;

  int16_t* rounded_queries = reinterpret_cast<int16_t*>(mixed);  // which isn't yet in use
  float query_units[Rows], totals[Rows];
  for (int r = 0; r < Rows; ++r) {
    int16_t* own = rounded_queries + r * head_dim;
    query_units[r] = round_block(queries + rows[r].offset, head_dim, kKeyFit, own);
    for (int64_t d = 0; d < head_dim; d += 16) __builtin_prefetch(out + rows[r].offset + d, 1);
  }
  constexpr bool kIsLow = Rows < kMaxTileRows;  // a prompt's tiles are tall
  const bool prefetches = !context.was_just_read;
  const auto score = prefetches ? score_integers<Rows, true> : score_integers<Rows, kIsLow>;
  const auto mix = prefetches ? mix_integers<Rows, true> : mix_integers<Rows, kIsLow>;
  score(context, rounded_queries, scores, stride, value_scales);

  for (int r = 0; r < Rows; ++r) {
    float* own = scores + r * stride;
    const Scoring for_integers{scoring.scale * query_units[r], scoring.cap, scoring.block};
    const float scale = mask(own, low, high, rows[r], for_integers);
    const float peak = largest(own + low, high - low);
    totals[r] = rows[r].sink_weight(peak * scale) +
                weigh(own + low, peak, scale, value_scales + low, high - low, sums + r * blocks,
                      maxima + r * blocks);
  }
  choose_units(sums, maxima, Rows * blocks, units, factors);

  std::fill_n(mixed, Rows * width, 0.f);
  // Rounded a block ahead, since reading what was just written would wait.
  alignas(64) int16_t weights[2][Rows * kBlockPositions];
  const auto round = [&](int64_t block) SHOAL_INLINE {
    SHOAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float* own = scores + r * stride + low + block * kBlockPositions;
      const Vec factor = splat(factors[r * blocks + block]);
      SHOAL_UNROLL
      for (int64_t i = 0; i < kBlockPositions; i += 2 * kLanes) {
        int16_t* to = weights[block % 2] + r * kBlockPositions + i;
        write_rounded(load(own + i) * factor, load(own + i + kLanes) * factor, to);
      }
    }
  };
  round(0);
  for (int64_t block = 0, start = low; block < blocks; ++block, start += kBlockPositions) {
    if (block + 1 < blocks) round(block + 1);
    mix(context, {weights[block % 2], units + block, blocks}, std::max(start, first),
        std::min(start + kBlockPositions, length), mixed, width);
  }
  for (int r = 0; r < Rows; ++r) {
    const Vec total = splat(totals[r]);
    for (int64_t d = 0; d < head_dim; d += 2 * kLanes) {
      const float* two = mixed + r * width + d;
      const Vec a = load(two) / total, b = load(two + kLanes) / total;
      float* to = out + rows[r].offset + d;
      store_some(to, head_dim - d, shuffle<interleaved_place>(a, b));
      store_some(to + kLanes, head_dim - d - kLanes, shuffle<second_interleaved_place>(a, b));
    }
  }
}

}  // namespace shoal::SHOAL_ISA
