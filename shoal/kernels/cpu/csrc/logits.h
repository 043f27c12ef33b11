// Kernels over rows of logits.
#pragma once

#include "simd.h"

namespace shoal::SHOAL_ISA {

inline void log_softmax(Pool& pool, const float* logits, float* out, int64_t rows, int64_t width) {
  pool.run(rows, [&](int64_t row) {
    const float* from = logits + row * width;
    float* to = out + row * width;
    const float peak = largest(from, width);
    const Vec log_total = splat(std::log(exponentiate(from, width, peak, 1, to)));
    for (int64_t i = 0; i < width; i += kLanes) {
      store_some(to + i, width - i, load_some(from + i, width - i) - splat(peak) - log_total);
    }
  });
}

// Each row's `count` largest values, by insertion. Among equals, the lowest id comes first.
inline void top_k(Pool& pool, const float* logits, float* values, int32_t* ids, int64_t rows,
                  int64_t width, int64_t count) {
  pool.run(rows, [&](int64_t row) {
    float* best = values + row * count;
    int32_t* best_ids = ids + row * count;
    for (int64_t id = 0; id < width; ++id) {
      const float x = logits[row * width + id];
      if (id >= count && !(x > best[count - 1])) continue;
      int64_t rank = std::min(id, count - 1);
      for (; rank > 0 && x > best[rank - 1]; --rank) {
        best[rank] = best[rank - 1], best_ids[rank] = best_ids[rank - 1];
      }
      best[rank] = x, best_ids[rank] = id;
    }
  });
}

struct Place {
  int32_t logits_row, tallies_row;
};

struct Penalties {
  float repetition, frequency, presence;
};

// A tally is twice a token's count in the answer, plus one if it is in the prompt.
inline void penalise(Pool& pool, float* logits, const int32_t* tallies, const Place* places,
                     const Penalties* penalties, int64_t count, int64_t width) {
  pool.run(count, [&](int64_t i) {
    float* row = logits + places[i].logits_row * width;
    const int32_t* tally = tallies + places[i].tallies_row * width;
    const auto [repetition, frequency, presence] = penalties[i];
    for (int64_t id = 0; id < width; ++id) {
      if (tally[id] > 0) row[id] = row[id] > 0 ? row[id] / repetition : row[id] * repetition;
      if (tally[id] > 1) row[id] -= tally[id] / 2 * frequency + presence;
    }
  });
}

}  // namespace shoal::SHOAL_ISA
