// The matmul on GGUF's quantised types, whose codes and scales keep the widths of the file. Each
// group of inputs is summed exactly, in integers, and the groups are added as floats, in order.
//
// A panel is a series of runs, each of 16 inputs, which is 16 operands of add_pairs. Scales lie
// apart, as [groups, fields, kPanelColumns], and those of K-quants' super-blocks likewise.
#pragma once

#include "integers.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t kRunInputs = 16;
constexpr int kRunOperands = 16;

// A run has the low four bits of its codes, or all eight, and then any higher bits.
template <int CodeBits>
struct RunCodes {
  static constexpr int kLowBits = CodeBits == 8 ? 8 : 4, kHighBits = CodeBits - kLowBits;
  static constexpr int64_t kRunBytes = CodeBits * sizeof(Vec);

  // The first bit of a field of this width, among the run's fields of that width.
  static int64_t place(int width, int64_t column, int64_t k) {
    const int64_t bit = (k / 2 * 2 + column / kLanes) * width;
    return (bit / 16 * 2 * kLanes + pair_place(column % kLanes, k % 2)) * 16 + bit % 16;
  }
  static SHOAL_INLINE void write(char* run, int operand, ShortBits codes) {
    const auto set = [&](int bit, ShortBits field) SHOAL_INLINE {
      set_bits(run + bit / 16 * sizeof(Vec), field << bit % 16);
    };
    set(operand * kLowBits, codes & uint16_t{(1 << kLowBits) - 1});
    if (kHighBits) set(kRunOperands * kLowBits + operand * kHighBits, codes >> kLowBits);
  }
  static int read(const char* run, int64_t column, int64_t k) {
    const int64_t low = place(kLowBits, column, k), high = place(kHighBits, column, k);
    if (CodeBits == 8) return static_cast<int8_t>(run[low / 8]);
    const int upper = kHighBits ? run[kLowBits * sizeof(Vec) + high / 8] >> high % 8 : 0;
    return (run[low / 8] >> low % 8 & 15) | (upper & ((1 << kHighBits) - 1)) << 4;
  }
  static SHOAL_INLINE Ints decode(const char* run, int operand) {
    const auto word = [&](int i) SHOAL_INLINE { return load<ShortBits>(run + i * sizeof(Vec)); };
    if (CodeBits == 8) return (Ints)((Shorts)(word(operand / 2) << (8 - operand % 2 * 8)) >> 8);
    const ShortBits low = word(operand / 4) >> operand % 4 * 4 & 15;
    if (!kHighBits) return (Ints)low;
    const int bit = operand * kHighBits % 16;
    const ShortBits high = word(4 + operand * kHighBits / 16);
    constexpr uint16_t kMask = ((1 << kHighBits) - 1) << 4;
    return (Ints)(low | ((bit < 4 ? high << (4 - bit) : high >> (bit - 4)) & kMask));
  }
};

// A weight is (code - Zero) * scale, plus an offset if Zero is kOffsets. Without super-blocks, the
// scale and the offset are fp16. With them, each is a byte times the super-block's fp16.
constexpr int kOffsets = -1;

template <int CodeBits, int Zero, bool HasSuperBlocks>
struct GgufType : RunCodes<CodeBits> {
  static constexpr bool kHasOffsets = Zero == kOffsets, kHasSuperBlocks = HasSuperBlocks;
  static constexpr int kZero = kHasOffsets ? 0 : Zero, kFields = 1 + kHasOffsets;
  using Scale = std::conditional_t<HasSuperBlocks, int8_t, uint16_t>;
};

using Q4_0 = GgufType<4, 8, false>;
using Q4_1 = GgufType<4, kOffsets, false>;
using Q5_0 = GgufType<5, 16, false>;
using Q5_1 = GgufType<5, kOffsets, false>;
using Q8_0 = GgufType<8, 0, false>;
using Q4_K = GgufType<4, kOffsets, true>;
using Q5_K = GgufType<5, kOffsets, true>;
using Q6_K = GgufType<6, 32, true>;

// A weight, or one panel of it. `group` and `super_block` count inputs, and are powers of two.
template <class Type>
struct GgufWeight {
  char* codes;
  typename Type::Scale* scales;
  uint16_t* super_scales;
  int64_t group, super_block;

  GgufWeight panel(int64_t index, int64_t inputs) const {
    const int64_t fields = index * Type::kFields * kPanelColumns;
    return {codes + index * (inputs / kRunInputs) * Type::kRunBytes,
            scales + ceil_div(inputs, group) * fields,
            Type::kHasSuperBlocks ? super_scales + ceil_div(inputs, super_block) * fields : nullptr,
            group, super_block};
  }

  // Of a panel's vector, at input k. Field 0 is the scale, and field 1 the offset.
  SHOAL_INLINE Vec factor(int64_t k, int field, int vector) const {
    const auto at = [&](int64_t size) SHOAL_INLINE {
      return (((k >> __builtin_ctzll(size)) * Type::kFields + field) * 2 + vector) * kLanes;
    };
    const auto* own = scales + at(group);
    if constexpr (!Type::kHasSuperBlocks) return load_half(own);
    else return to_floats(load_bytes(own)) * load_half(super_scales + at(super_block));
  }
};

// Copies codes[rows, inputs] and their scales into outputs first, first + 1, ... of a zeroed weight.
template <class Type>
void pack_gguf(Pool& pool, const uint8_t* codes, const typename Type::Scale* scales,
               const uint16_t* super_scales, GgufWeight<Type> weight, int64_t first, int64_t rows,
               int64_t inputs) {
  const auto write = [&](int64_t panel, int64_t k, int vector, Bits two) {
    char* run = weight.codes + (panel * inputs + k) / kRunInputs * Type::kRunBytes;
    Type::write(run, k % kRunInputs + vector, as_pairs(two));
  };
  pack_rows<int16_t>(pool, first, rows, inputs, kRunInputs, codes_from(codes, inputs), write);
  const auto fields = [&](int64_t size) { return ceil_div(inputs, size) * Type::kFields; };
  pack_values(pool, scales, weight.scales, first, rows, fields(weight.group));
  if (Type::kHasSuperBlocks) {
    pack_values(pool, super_scales, weight.super_scales, first, rows, fields(weight.super_block));
  }
}

template <class Type>
void embed_gguf(Pool& pool, GgufWeight<Type> weight, const int32_t* ids, float* out, int64_t tokens,
                int64_t width, int64_t first, int64_t rows, float scale) {
  const auto read = [&](int64_t index, int64_t column, int64_t k) {
    const GgufWeight<Type> panel = weight.panel(index, width);
    const auto factor = [&](int field) {
      return panel.factor(k, field, column / kLanes)[column % kLanes];
    };
    const char* run = panel.codes + k / kRunInputs * Type::kRunBytes;
    const float value = (Type::read(run, column, k % kRunInputs) - Type::kZero) * factor(0);
    return Type::kHasOffsets ? value + factor(1) : value;
  };
  embed_rows(pool, ids, out, tokens, width, first, rows, scale, read);
}

// As round_to_int16, and then a word for each group: the sum of its values if the type has offsets,
// or else what the type's zero point takes from the group's integer sum.
template <class Type>
void round_for_gguf(Pool& pool, const float* x, float* out, int64_t rows, int64_t x_width,
                    int64_t inputs, int64_t group) {
  each_row(pool, rows, inputs, [&](int64_t row) {
    float* to = out + row * (rounded_width(inputs) + ceil_div(inputs, group));
    float* word = to + rounded_width(inputs);
    for (int64_t k = 0; k < inputs; k += kBlockInputs) {
      const int64_t size = std::min(kBlockInputs, inputs - k);
      int16_t* integers = reinterpret_cast<int16_t*>(to) + k;
      const float unit = round_block(x + row * x_width + k, size, kActivationFit, integers);
      to[units_offset(inputs) + k / kBlockInputs] = unit;
      for (int64_t i = 0; (Type::kHasOffsets || Type::kZero) && i < size; ++word) {
        int32_t sum = 0;
        for (const int64_t end = std::min(i + group, size); i < end; i += kRunInputs) {
          for (int j = 0; j < kRunInputs; ++j) sum += integers[i + j];
        }
        const int32_t taken = -Type::kZero * sum;
        *word = Type::kHasOffsets ? sum * unit : load<float>(&taken);
      }
    }
  });
}

// What a tile reads of a strip's two panels, straight from the weight.
template <class Type, int Rows>
struct StoredPanels {
  static constexpr bool kHasOffsets = Type::kHasOffsets, kHasZeroPoint = Type::kZero;

  GgufWeight<Type> panels[2];
  int64_t group;
  Prefetch<Type::kRunBytes, Rows> prefetcher;

  SHOAL_INLINE Ints operand(int panel, uint64_t k, int number) const {
    return Type::decode(panels[panel].codes + k / kRunInputs * Type::kRunBytes, number);
  }
  SHOAL_INLINE Vec factor(int panel, int64_t k, int field, int vector) const {
    const int64_t ahead = (k >> __builtin_ctzll(group)) + 8;
    const auto* scales = panels[panel].scales + (2 * ahead + vector) * Type::kFields * kLanes;
    if (!field) __builtin_prefetch(scales);
    return panels[panel].factor(k, field, vector);
  }
  SHOAL_INLINE void prefetch(int count) {
    for (int p = 0; p < count; ++p) prefetcher.from(panels[p].codes);
    prefetcher.advance();
  }
};

// The same, decoded once for all of a task's tiles. They share out the prefetching of the next task.
template <bool HasOffsets>
struct DecodedPanels {
  static constexpr bool kHasOffsets = HasOffsets, kHasZeroPoint = false;

  const Ints* operands[2];  // less any zero point
  const Vec* factors[2];    // [groups, 2, vectors]
  int64_t group;
  const char* ahead[2];
  int64_t ahead_step;

  SHOAL_INLINE Ints operand(int panel, int64_t k, int number) const {
    return operands[panel][k + number];
  }
  SHOAL_INLINE Vec factor(int panel, int64_t k, int field, int vector) const {
    return factors[panel][(k >> __builtin_ctzll(group)) * 4 + field * 2 + vector];
  }
  SHOAL_INLINE void prefetch(int count) {
    for (int p = 0; p < count; ahead[p++] += ahead_step) {
      for (int64_t at = 0; at < ahead_step; at += 64) __builtin_prefetch(ahead[p] + at, 0, 2);
    }
  }
};

// `panels` begins with the tile's first panel.
template <int Rows, class Panels>
__attribute__((noinline)) void gguf_tile(const Strip& strip, Panels panels, int64_t row,
                                         int first_panel) {
  constexpr int kVectors = Tile<Rows>::kVectors;
  const int64_t inputs = strip.inputs, stride = strip.x_stride;
  const float* units = strip.x + row * stride + units_offset(inputs);
  const float* words = strip.x + row * stride + rounded_width(inputs);
  RowPointers<Rows> x(strip.x + row * stride, stride);

  Tile<Rows> totals;
  totals.clear();
  for (int64_t first = 0; first < inputs; first += panels.group, ++words) {
    Tile<Rows, Ints> tile;
    tile.each([&](int r, int, Ints& sum) SHOAL_INLINE {
      sum = Ints{} + (Panels::kHasZeroPoint ? load<int32_t>(words + r * stride) : 0);
    });
    int64_t k = first;
    do {
      panels.prefetch(kVectors / 2);
      SHOAL_UNROLL
      for (int turn = 0; turn < kRunOperands / 2; ++turn) {
        Ints weights[kVectors];
        SHOAL_UNROLL
        for (int v = 0; v < kVectors; ++v) weights[v] = panels.operand(v / 2, k, 2 * turn + v % 2);
        tile.each([&](int r, int v, Ints& sum) SHOAL_INLINE {
          sum = add_pairs(sum, load<int32_t>(x.at[r] + turn), weights[v]);
        });
      }
      x.advance(kRunInputs / 2);
    } while ((k += kRunInputs) < std::min(first + panels.group, inputs));
    SHOAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec scale = panels.factor(v / 2, first, 0, v % 2);
      const Vec offset = Panels::kHasOffsets ? panels.factor(v / 2, first, 1, v % 2) : Vec{};
      SHOAL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec unit = splat(units[r * stride + first / kBlockInputs]);
        Vec total = fma(to_floats(tile.sums[r][v]) * scale, unit, totals.sums[r][v]);
        if (Panels::kHasOffsets) total = fma(offset, splat(words[r * stride]), total);
        totals.sums[r][v] = total;
      }
    }
  }
  totals.each([&](int r, int v, Vec total) SHOAL_INLINE {
    strip.put(row + r, first_panel + v / 2, v % 2, total);
  });
}

template <bool HasOffsets>
__attribute__((noinline)) void decoded_gguf_strip(const Strip& strip,
                                                  const DecodedPanels<HasOffsets>& both) {
  strip.each_tile([&](auto height, int64_t row, int panel, int64_t number) {
    DecodedPanels<HasOffsets> own = both;
    own.operands[0] = both.operands[panel], own.factors[0] = both.factors[panel];
    const int64_t skipped = number * both.ahead_step * (strip.inputs / kRunInputs);
    own.ahead[0] = both.ahead[panel] + skipped, own.ahead[1] += skipped;
    gguf_tile<height()>(strip, own, row, panel);
  });
}

template <class Type>
DecodedPanels<Type::kHasOffsets> decode_gguf(const Strip& strip, const GgufWeight<Type>* panels) {
  const int64_t inputs = strip.inputs, group = panels->group, runs = inputs / kRunInputs;
  const int64_t vectors = inputs + 4 * ceil_div(inputs, group);  // of one panel
  Ints* memory = reinterpret_cast<Ints*>(scratch(2 * vectors * kLanes));
  DecodedPanels<Type::kHasOffsets> decoded;
  decoded.group = group, decoded.ahead_step = ceil_div(Type::kRunBytes, strip.tiles());
  for (int p = 0; p < 2; ++p) {
    const GgufWeight<Type> panel = panels[p];
    Ints* operands = memory + p * vectors;
    Vec* factors = reinterpret_cast<Vec*>(operands + inputs);
    decoded.operands[p] = operands, decoded.factors[p] = factors;
    const char* const end = decoded.ahead[p] = panel.codes + runs * Type::kRunBytes;
    for (const char* run = panel.codes; run < end; run += Type::kRunBytes) {
      _Pragma("GCC unroll 16")
      for (int i = 0; i < kRunOperands; ++i) {
        *operands++ = (Ints)((Shorts)Type::decode(run, i) - int16_t{Type::kZero});
      }
    }
    const auto* next_scales = panel.panel(1, inputs).scales;
    for (int64_t k = 0; k < inputs; k += group, factors += 4) {
      for (int i = 0; i < 2 * Type::kFields; ++i, next_scales += kLanes) {
        factors[i] = panel.factor(k, i / 2, i % 2);
        __builtin_prefetch(next_scales, 0, 2);
      }
    }
  }
  return decoded;
}

// `x` is from round_for_gguf.
template <class Type>
void linear_gguf(Pool& pool, GgufWeight<Type> weight, const float* x, const float* bias,
                 const int32_t* starts, float* out, int64_t rows, int64_t x_width, int64_t inputs,
                 int64_t outputs, int64_t count) {
  constexpr int kMostRowsAsStored = 4;  // more take tiles that all types share
  const Matmul matmul{x, bias, starts, out, rows, x_width, inputs, outputs, count};
  each_strip(pool, matmul, true, [&](const Strip& strip) {
    if (strip.first_tile == strip.end_tile) return;
    const GgufWeight<Type> panels[] = {weight.panel(strip.panels[0], inputs),
                                       weight.panel(strip.panels[1], inputs)};
    if (strip.rows > kMostRowsAsStored) {
      return decoded_gguf_strip(strip, decode_gguf(strip, panels));
    }
    with_constant_rows<kMostRowsAsStored>(strip.rows, [&](auto height) {
      for (int p = 0; p < 2; p += Tile<height()>::kVectors / 2) {
        const StoredPanels<Type, height()> stored{
            {panels[p], panels[1]}, weight.group, {strip, inputs / kRunInputs, 0}};
        gguf_tile<height()>(strip, stored, 0, p);
      }
    });
  });
}

}  // namespace shoal::SHOAL_ISA
