// The matmul in integers. A run of inputs that share their two scales is summed exactly, and the
// runs are added as floats, in order.
#pragma once

#include "codes.h"
#include "prefetch.h"

namespace shoal::SHOAL_ISA {

// A strip's two panels. `group` is a whole number of steps, or else the whole row.
template <class Format>
struct CodePanels {
  const char* codes[2];
  const typename Format::Scale* scales[2];
  int64_t group;
  const float* row_scales = nullptr;  // of the whole weight
  // If not null, where the first tile leaves the codes as Int16 for the others.
  char* unpacked[2] = {};

  CodePanels(const Strip& strip, const char* packed, const typename Format::Scale* all_scales,
             int64_t group)
      : group(group) {
    for (int p = 0; p < 2; ++p) {
      codes[p] = packed + strip.panels[p] * panel_bytes<Format>(strip.inputs);
      scales[p] = all_scales + strip.panels[p] * ceil_div(strip.inputs, group) * kPanelColumns;
    }
  }
};

SHOAL_INLINE inline Bits load_scales(const uint32_t* from) { return load<Bits>(from); }
SHOAL_INLINE inline Bits load_scales(const int8_t* from) { return (Bits)load_bytes(from); }

template <class Format, int Rows, bool IsUnpacked>
__attribute__((noinline)) void integer_tile(const Strip& strip, const CodePanels<Format>& panels,
                                            int64_t row, int first_panel, int64_t number) {
  using Read = std::conditional_t<IsUnpacked, Int16, Format>;
  constexpr int kVectors = Tile<Rows>::kVectors;
  const int64_t inputs = strip.inputs, stride = strip.x_stride, group = panels.group;
  const int64_t block = Format::kIsW8A8 ? inputs : kBlockInputs;
  const float *x = strip.x + row * stride, *units = x + units_offset(inputs);
  const char* const starts[] = {panels.codes[first_panel], panels.codes[1]};
  char* const unpacked[] = {panels.unpacked[first_panel], panels.unpacked[1]};
  const char* const* from = IsUnpacked ? unpacked : starts;
  const char* codes[] = {from[0], from[1]};
  // A strip's tiles differ by a row at most, so a low one is alone.
  constexpr bool kMayUnpack = Read::kIsSlowToDecode && 2 * Rows >= kMaxTileRows;
  const typename Format::Scale* scales[] = {panels.scales[first_panel], panels.scales[1]};
  const auto scale_words = [&](int v) { return load_scales(scales[v / 2] + v % 2 * kLanes); };
  Prefetch<Format::kStepBytes, Rows> prefetch(strip, ceil_div(inputs, kStepInputs), number);

  Tile<Rows> totals;
  totals.clear();
  for (int64_t k = 0, group_end = group, block_end = block; k < inputs;) {
    Read formats[kVectors];
    SHOAL_UNROLL
    for (int v = 0; v < kVectors; ++v) formats[v].set(scale_words(v));
    Tile<Rows, Ints> tile;
    tile.clear();
    for (const int64_t end = std::min({group_end, block_end, inputs}); k < end; k += kStepInputs) {
      SHOAL_UNROLL
      for (int turn = 0; turn < Format::kTurns; ++turn, ++x) {
        Ints weights[kVectors];
        SHOAL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          weights[v] = formats[v].decode(codes[v / 2], 2 * turn + v % 2);
        }
        if (kMayUnpack && unpacked[0]) {
          SHOAL_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            char* step = unpacked[v / 2] + k * (Int16::kStepBytes / kStepInputs);
            store(reinterpret_cast<float*>(step) + (2 * turn + v % 2) * kLanes, (Vec)weights[v]);
          }
        }
        tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
          sum = Format::add(sum, load<int32_t>(x + r * stride), weights[v]);
        });
      }
      SHOAL_UNROLL
      for (int p = 0; p < kVectors / 2; ++p) {
        prefetch.from(starts[p]);
        codes[p] += Read::kStepBytes;
      }
      prefetch.advance();
    }
    tile.each([&](int r, int v, Ints sum) SHOAL_INLINE {
      if constexpr (Format::kIsW8A8) sum -= load<int32_t>(units + r * stride + 1);
      const Vec scaled = to_floats(sum) * Format::scale(scale_words(v));
      totals.sums[r][v] = fma(scaled, splat(units[r * stride]), totals.sums[r][v]);
    });
    if (k >= block_end) block_end += block, ++units;
    if (k >= group_end) {
      group_end += group;
      for (auto& each : scales) {
        for (int v = 0; v < 2; ++v, each += kLanes) __builtin_prefetch(each + 8 * kPanelColumns);
      }
    }
  }
  totals.each([&](int r, int v, Vec total) SHOAL_INLINE {
    const int64_t column = strip.panels[first_panel + v / 2] * kPanelColumns + v % 2 * kLanes;
    if (panels.row_scales) total *= load(panels.row_scales + column);
    strip.put(row + r, first_panel + v / 2, v % 2, total);
  });
}

// `x` has been rounded.
template <class Format>
void linear_integers(Pool& pool, const char* packed, const typename Format::Scale* scales,
                     int64_t group, const float* row_scales, const float* x, const float* bias,
                     const int32_t* starts, float* out, int64_t rows, int64_t x_width,
                     int64_t inputs, int64_t outputs, int64_t count) {
  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count};
  each_strip(pool, matmul, true, [&](const Strip& strip) {
    CodePanels<Format> panels(strip, packed, scales, group);
    panels.row_scales = row_scales;
    if (Format::kIsSlowToDecode && strip.end_tile - strip.first_tile > 1) {
      const int64_t bytes = panel_bytes<Int16>(inputs);
      panels.unpacked[0] = reinterpret_cast<char*>(scratch(2 * bytes / sizeof(float)));
      panels.unpacked[1] = panels.unpacked[0] + bytes;
    }
    strip.each_tile([&](auto height, int64_t row, int panel, int64_t number) {
      constexpr auto first = integer_tile<Format, height(), false>;
      constexpr auto later = integer_tile<Format, height(), Format::kIsSlowToDecode>;
      (number == strip.first_tile ? first : later)(strip, panels, row, panel, number);
    });
  });
}

}  // namespace shoal::SHOAL_ISA
