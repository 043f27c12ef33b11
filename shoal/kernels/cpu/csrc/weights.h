// What every format of weights shares. A weight [outputs, inputs] is cut into panels of a few
// outputs, each stored input by input, so that a tile reads memory front to back. Zeros pad it to
// an even number of panels.
#pragma once

#include "tile.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t kPanelColumns = 2 * kLanes, kPairColumns = 2 * kPanelColumns;

// out[i] = weight[ids[i] - first] * scale, or zeros if it has no such row, where read(panel,
// column, k) gives one value. Reading the packed form lets a tied head be stored once.
template <class Read>
void embed_rows(Pool& pool, const int32_t* ids, float* out, int64_t tokens, int64_t width,
                int64_t first, int64_t rows, float scale, const Read& read) {
  pool.run(tokens, [&](int64_t token) {
    const int64_t id = ids[token] - first;
    if (id < 0 || id >= rows) return void(std::fill_n(out + token * width, width, 0.f));
    for (int64_t k = 0; k < width; ++k) {
      out[token * width + k] = read(id / kPanelColumns, id % kPanelColumns, k) * scale;
    }
  });
}

}  // namespace shoal::SHOAL_ISA
