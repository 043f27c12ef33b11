// How weights are stored. A weight [outputs, inputs] is packed as [panels, inputs, kPanelColumns],
// so that a tile reads memory front to back. Zeros pad it to an even number of panels.
#pragma once

#include "tile.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t kPanelColumns = 2 * kLanes, kPairColumns = 2 * kPanelColumns;

// A format says where a column sits in a panel's row, and decodes that row into two vectors.
struct Float32 {
  using Stored = float;
  static int64_t place(int64_t column) { return column; }
  static void decode(const Stored* row, Vec* out) {
    out[0] = load(row);
    out[1] = load(row + kLanes);
  }
};

struct Float16 {
  using Stored = uint16_t;
  static int64_t place(int64_t column) { return column; }
  static void decode(const Stored* row, Vec* out) {
    out[0] = load_half(row);
    out[1] = load_half(row + kLanes);
  }
};

// The two vectors are interleaved, so one load, a shift and a mask widen both.
struct BFloat16 {
  using Stored = uint16_t;
  static int64_t place(int64_t column) { return column % kLanes * 2 + column / kLanes; }
  static void decode(const Stored* row, Vec* out) {
    const Bits pairs = load<Bits>(row);
    out[0] = (Vec)(pairs << 16);
    out[1] = (Vec)(pairs & 0xffff0000u);
  }
};

// Calls copy(row, panel, column in the panel) for outputs first, first + 1, ...
template <class Copy>
void each_output(Pool& pool, int64_t first, int64_t rows, const Copy& copy) {
  const int64_t end = first + rows, first_panel = first / kPanelColumns;
  pool.run(ceil_div(end, kPanelColumns) - first_panel, [&](int64_t task) {
    const int64_t panel = first_panel + task, start = panel * kPanelColumns;
    for (int64_t n = std::max(start, first); n < std::min(start + kPanelColumns, end); ++n) {
      copy(n - first, panel, n - start);
    }
  });
}

// Copies source[rows, inputs] into outputs first, first + 1, ... of a zeroed packed weight.
template <class Format, class Stored = typename Format::Stored>
void pack(Pool& pool, const Stored* source, Stored* packed, int64_t first, int64_t rows,
          int64_t inputs) {
  each_output(pool, first, rows, [&](int64_t row, int64_t panel, int64_t column) {
    Stored* to = packed + panel * kPanelColumns * inputs + Format::place(column);
    for (int64_t k = 0; k < inputs; ++k) to[k * kPanelColumns] = source[row * inputs + k];
  });
}

// out[i] = weight[ids[i] - first] * scale, or zeros if it has no such row. Reading the packed form
// lets a tied head be stored once.
template <class Format, class Stored = typename Format::Stored>
void embed(Pool& pool, const int32_t* ids, const Stored* packed, float* out, int64_t tokens,
           int64_t width, int64_t first, int64_t rows, float scale) {
  pool.run(tokens, [&](int64_t token) {
    const int64_t id = ids[token] - first, column = id % kPanelColumns;
    if (id < 0 || id >= rows) return void(std::fill_n(out + token * width, width, 0.f));
    const Stored* panel = packed + (id - column) * width;
    for (int64_t k = 0; k < width; ++k) {
      Vec row[2];
      Format::decode(panel + k * kPanelColumns, row);
      out[token * width + k] = row[column / kLanes][column % kLanes] * scale;
    }
  });
}

}  // namespace shoal::SHOAL_ISA
