// How a matmul is cut into tasks, whatever its weights' format.
//
// A task takes one panel from each half of the weight. A thread that works through its tasks then
// reads two long streams, which draws more from memory than one does.
#pragma once

#include "weights.h"

namespace shoal::SHOAL_ISA {

// A band of x's rows stays in the L2 cache while the weights stream past it. It has a least
// height, since each band reads the weights anew.
constexpr int64_t kBandBytes = 256 << 10, kMinBandRows = 96;

constexpr int64_t kTasksForAThread = 8, kUsualParts = 3, kTilesInAPart = 4;

// out = x @ weight.T + bias, where the weight may be a stack of `count` matrices. With `starts`,
// matrix m takes the rows from starts[m] up to starts[m + 1]. Without, row r takes r % count.
struct Matmul {
  const float* x;         // [rows, x_width]: `inputs` values first, as floats or rounded
  const float* bias;      // [count, outputs], or null
  const int32_t* starts;  // [count + 1], or null
  float* out;             // [rows, outputs]
  int64_t rows, x_width, inputs, outputs, count;
  int64_t least_band_rows = kMinBandRows;
};

// One task: some rows, times two panels.
struct Strip {
  const float *x, *bias;
  float* out;
  int64_t rows, x_stride, out_stride, inputs, outputs;
  int64_t panels[2];             // counted through the whole stack
  int64_t columns[2];            // the first of each panel
  int64_t first_tile, end_tile;  // this task's share

  // Writes the first or second vector of a panel.
  SHOAL_INLINE void put(int64_t row, int panel, int vector, Vec sum) const {
    const int64_t n = columns[panel] + vector * kLanes;
    if (bias) sum += load_some(bias + n, outputs - n);
    store_some(out + row * out_stride + n, outputs - n, sum);
  }

  // Before a tile's arithmetic, so that its stores don't wait for the cache.
  SHOAL_INLINE void prefetch_results(int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      SHOAL_UNROLL
      for (int64_t n = 0; n < kPairColumns; n += std::min<int64_t>(kPanelColumns, 16)) {
        const int64_t column = columns[n / kPanelColumns] + n % kPanelColumns;
        __builtin_prefetch(out + row * out_stride + column, 1);
      }
    }
  }

  int64_t tiles() const { return ceil_div(rows, kMaxTileRows); }
  int64_t first_row_of(int64_t tile) const { return rows * tile / tiles(); }

  // Calls run(height, first row, first panel, number of the tile) to cover the strip with tiles.
  template <class Run>
  SHOAL_INLINE void each_tile(Run run) const {
    for (int64_t t = first_tile; t < end_tile; ++t) {
      const int64_t begin = first_row_of(t), end = first_row_of(t + 1);
      prefetch_results(begin, end);
      with_constant_rows(end - begin, [&](auto height) {
        for (int p = 0; p < 2; p += Tile<height()>::kVectors / 2) run(height, begin, p, t);
      });
    }
  }
};

// A task's rows as tiles of nearly equal height, for kernels that pass over them many times.
template <int MostRows>
struct RowTiles {
  int64_t first, end, count, least, taller;

  explicit RowTiles(const Strip& strip)
      : first(strip.first_row_of(strip.first_tile)),
        end(strip.first_row_of(strip.end_tile)),
        count(ceil_div(end - first, MostRows)),
        least(count ? (end - first) / count : 0),
        taller(end - first - least * count) {}

  // Calls run(height, first row).
  template <class Run>
  SHOAL_INLINE void each(Run run) const {
    for (int64_t tile = 0, row = first; tile < count; ++tile) {
      const int64_t rows = least + (tile < taller);
      with_constant_rows<MostRows>(rows, [&](auto height) { run(height, row); });
      row += rows;
    }
  }
};

// Unless it `is_divisible`, a strip is one task, as suits those that prepare its weights first.
template <class Task>
void each_strip(Pool& pool, const Matmul& m, bool is_divisible, const Task& task) {
  struct Band {
    int64_t matrix, first_row, rows;
  };
  const int64_t step = m.starts ? 1 : m.count;  // from one of a matrix's rows to the next
  std::vector<Band> bands;
  for (int64_t matrix = 0; matrix < m.count; ++matrix) {
    const int64_t first = m.starts ? m.starts[matrix] : matrix;
    const int64_t rows = m.starts ? m.starts[matrix + 1] - first : m.rows / m.count;
    const int64_t count = ceil_div(rows, std::max(kBandBytes / (4 * m.x_width), m.least_band_rows));
    for (int64_t band = 0; band < count; ++band) {
      const int64_t begin = rows * band / count, end = rows * (band + 1) / count;
      bands.push_back({matrix, first + begin * step, end - begin});
    }
  }
  const int64_t pairs = ceil_div(m.outputs, kPairColumns);
  // With several parts to a strip, a narrow weight divides more evenly among the threads. But each
  // part reads and decodes the weights anew.
  const int64_t strips = bands.size() * pairs, tiles = ceil_div(m.rows / m.count, kMaxTileRows);
  const int64_t wanted = ceil_div(kTasksForAThread * pool.threads(), strips + 1);
  const int64_t needed = ceil_div(2 * pool.threads(), strips + 1);  // to leave no thread idle
  const int64_t usual = std::min(kUsualParts, tiles / kTilesInAPart);
  const int64_t most_parts = is_divisible ? std::max(usual, needed) : 1;
  const int64_t parts = std::clamp<int64_t>(std::min(wanted, tiles), 1, most_parts);
  pool.run(strips * parts, [&](int64_t index) {
    const Band& band = bands[index / parts / pairs];
    const int64_t pair = index / parts % pairs, part = index % parts;
    const int64_t panel = band.matrix * 2 * pairs + pair, own = ceil_div(band.rows, kMaxTileRows);
    const float* bias = m.bias ? m.bias + band.matrix * m.outputs : nullptr;
    task(Strip{m.x + band.first_row * m.x_width, bias, m.out + band.first_row * m.outputs,
               band.rows, m.x_width * step, m.outputs * step, m.inputs, m.outputs,
               {panel, panel + pairs}, {pair * kPanelColumns, (pair + pairs) * kPanelColumns},
               own * part / parts, own * (part + 1) / parts});
  });
}

}  // namespace shoal::SHOAL_ISA
