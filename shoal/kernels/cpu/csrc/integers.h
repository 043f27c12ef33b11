// The matmul in integers. A run of inputs that share their two scales is summed exactly, and the
// runs are added as floats, in order.
#pragma once

#include "codes.h"
#include "strips.h"

namespace shoal::SHOAL_ISA {

// Fewer tiles each decode in their registers.
constexpr int64_t kLeastTilesToUnpack = 3;

// A strip's two panels. `group` is a whole number of steps, or else the whole row.
struct CodePanels {
  const char* codes[2];
  const uint32_t* scales[2];
  int64_t group;
  const char* unpacked[2];  // the codes as Int16, if there is such a copy
};

// Decodes both panels into the calling thread's working memory.
template <class Format>
void unpack(CodePanels& panels, int64_t inputs) {
  float* to = scratch(2 * panel_bytes<Int16>(inputs) / sizeof(float));
  for (int p = 0; p < 2; ++p) {
    panels.unpacked[p] = reinterpret_cast<const char*>(to);
    const char* step = panels.codes[p];
    const uint32_t* scales = panels.scales[p];
    for (int64_t k = 0; k < inputs; scales += kPanelColumns) {
      Format formats[2];
      for (int v = 0; v < 2; ++v) formats[v].set(load<Bits>(scales + v * kLanes));
      for (const int64_t end = std::min(k + panels.group, inputs); k < end; k += kStepInputs) {
        Ints operands[4];
        SHOAL_UNROLL
        for (int i = 0; i < 4; ++i) operands[i] = formats[i % 2].decode(step, i);
        SHOAL_UNROLL
        for (int i = 0; i < 4; ++i, to += kLanes) store(to, (Vec)operands[i]);
        step += Format::kStepBytes;
      }
    }
  }
}

template <class Format, int Rows, bool IsUnpacked>
__attribute__((noinline)) void integer_tile(const Strip& strip, const CodePanels& panels,
                                            int64_t row, int first_panel, int64_t number) {
  using Read = std::conditional_t<IsUnpacked, Int16, Format>;
  constexpr int kVectors = Tile<Rows>::kVectors;
  const int64_t inputs = strip.inputs, stride = strip.x_stride, group = panels.group;
  const int64_t block = Format::kIsW8A8 ? inputs : kBlockInputs;
  const float *x = strip.x + row * stride, *units = x + units_offset(inputs);
  const char* const starts[] = {panels.codes[first_panel], panels.codes[1]};
  const char* const* both = IsUnpacked ? panels.unpacked : panels.codes;
  const char* codes[] = {both[first_panel], both[1]};
  const uint32_t* scales[] = {panels.scales[first_panel], panels.scales[1]};
  const auto scale_words = [&](int v) { return load<Bits>(scales[v / 2] + v % 2 * kLanes); };
  Prefetch prefetch(Format::kStepBytes, ceil_div(inputs, kStepInputs), number, strip.tiles());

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
        tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
          sum = Format::add(sum, load<int32_t>(x + r * stride), weights[v]);
        });
      }
      SHOAL_UNROLL
      for (int p = 0; p < kVectors / 2; ++p) {
        prefetch.from<Format::kStepBytes>(starts[p]);
        codes[p] += Read::kStepBytes;
      }
      prefetch.offset += prefetch.step;
    }
    tile.each([&](int r, int v, Ints sum) SHOAL_INLINE {
      if constexpr (Format::kIsW8A8) sum -= load<int32_t>(units + r * stride + 1);
      const Vec scaled = to_floats(sum) * Format::scale(scale_words(v));
      totals.sums[r][v] = fma(scaled, splat(units[r * stride]), totals.sums[r][v]);
    });
    if (k >= block_end) block_end += block, ++units;
    if (k >= group_end) {
      group_end += group;
      for (auto& each : scales) __builtin_prefetch((each += kPanelColumns) + 8 * kPanelColumns);
    }
  }
  totals.each([&](int r, int v, Vec total) SHOAL_INLINE {
    strip.put(row + r, first_panel + v / 2, v % 2, total);
  });
}

// `x` has been rounded.
template <class Format>
void linear_integers(Pool& pool, const char* packed, const uint32_t* scales, int64_t group,
                     const float* x, const float* bias, const int32_t* starts, float* out,
                     int64_t rows, int64_t x_width, int64_t inputs, int64_t outputs,
                     int64_t count) {
  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count};
  const int64_t panel_scales = ceil_div(inputs, group) * kPanelColumns;
  each_strip(pool, matmul, [&](const Strip& strip) {
    CodePanels panels{{}, {}, group, {}};
    for (int p = 0; p < 2; ++p) {
      panels.codes[p] = packed + strip.panels[p] * panel_bytes<Format>(inputs);
      panels.scales[p] = scales + strip.panels[p] * panel_scales;
    }
    const auto multiply = [&](auto is_unpacked) {
      strip.each_tile([&](auto height, int64_t row, int panel, int64_t number) {
        integer_tile<Format, height(), is_unpacked()>(strip, panels, row, panel, number);
      });
    };
    if constexpr (Format::kIsSlowToDecode) {
      if (strip.tiles() >= kLeastTilesToUnpack * strip.parts) {
        unpack<Format>(panels, inputs);
        return multiply(std::true_type{});
      }
    }
    multiply(std::false_type{});
  });
}

}  // namespace shoal::SHOAL_ISA
