// LoRA: out += scale * (x @ A.T) @ B, where each row has its own adapter.
//
// A task is a few rows that share an adapter, for one projection. It does both products, so a call
// has one barrier. Each pass streams four rows of A or B, and prefetches for the next pass.
#pragma once

#include "simd.h"

namespace shoal::SHOAL_ISA {

constexpr int kLoraRows = kRegisters / 8, kPassRanks = 4;

// As LoraStack, in kernels/arguments.py. T is float, or uint16_t for fp16.
template <class T>
struct LoraStack {
  const T *a, *b;
  const int32_t* ranks;
  const float* scales;
  const int32_t* starts;
  int64_t slots, parts, most_rank, inputs, outputs;
};

// One part's A or B, for one adapter.
template <class T>
struct LoraMatrix {
  const T* data;
  int64_t rank, width, stride;

  // Past the last row, that one again.
  const T* row(int64_t index) const { return data + std::min(index, rank - 1) * stride; }
  LoraMatrix from(int64_t first) const { return {row(first), rank - first, width, stride}; }
};

inline Vec load_lora(const float* from, int64_t left) { return load_some(from, left); }

inline Vec load_lora(const uint16_t* from, int64_t left) {
  if (left >= kLanes) return load_half(from);
  uint16_t some[kLanes] = {};
  std::copy_n(from, left, some);
  return load_half(some);
}

// Calls use(column, left, vectors) along the first rows of `matrix`.
template <class T, class Use>
SHOAL_INLINE inline void lora_pass(const LoraMatrix<T>& matrix, const LoraMatrix<T>& next,
                                   const Use& use) {
  const T* rows[kPassRanks];
  for (int j = 0; j < kPassRanks; ++j) rows[j] = matrix.row(j);
  const auto visit = [&](int64_t column, int64_t left) SHOAL_INLINE {
    Vec weights[kPassRanks];
    SHOAL_UNROLL
    for (int j = 0; j < kPassRanks; ++j) weights[j] = load_lora(rows[j] + column, left);
    use(column, left, weights);
  };
  // The next pass's rows are fetched one after another, at a pace that ends with this pass.
  const int64_t width = matrix.width, bytes = next.width * sizeof(T);
  const int64_t lines = ceil_div(kPassRanks * ceil_div(bytes, 64), ceil_div(width, kLanes));
  const char* ahead = reinterpret_cast<const char*>(next.data);
  int64_t column = 0, at = 0;
  for (; column + kLanes <= width; column += kLanes) {
    for (int64_t i = 0; i < lines; ++i) {
      __builtin_prefetch(ahead + at);
      if ((at += 64) >= bytes) at = 0, ahead += next.stride * sizeof(T);
    }
    visit(column, kLanes);
  }
  if (column < width) visit(column, width - column);
}

// low[r * kPassRanks + j] = x[r] . a[j]
template <int Rows, class T>
__attribute__((noinline)) void lora_shrink(const float* const* inputs, LoraMatrix<T> a,
                                           LoraMatrix<T> next, float* low) {
  constexpr int kSums = Rows * kPassRanks;
  const float* x[Rows];
  std::copy_n(inputs, Rows, x);
  Vec sums[round_up(kSums, kLanes)] = {};
  lora_pass(a, next, [&](int64_t column, int64_t left, const Vec* weights) SHOAL_INLINE {
    SHOAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec values = load_some(x[r] + column, left);
      SHOAL_UNROLL
      for (int j = 0; j < kPassRanks; ++j) {
        sums[r * kPassRanks + j] = fma(values, weights[j], sums[r * kPassRanks + j]);
      }
    }
  });
  SHOAL_UNROLL
  for (int i = 0; i < kSums; i += kLanes) store(low + i, fold_each(sums + i, add));
}

// out[r] += scale * low[r * kPassRanks + j] * b[j], in order of j.
template <int Rows, class T>
__attribute__((noinline)) void lora_expand(const float* low, float scale, LoraMatrix<T> b,
                                           LoraMatrix<T> next, float* const* outputs) {
  float* out[Rows];
  Vec factors[Rows][kPassRanks];
  SHOAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    out[r] = outputs[r];
    SHOAL_UNROLL
    for (int j = 0; j < kPassRanks; ++j) {
      factors[r][j] = splat(j < b.rank ? scale * low[r * kPassRanks + j] : 0);
    }
  }
  lora_pass(b, next, [&](int64_t column, int64_t left, const Vec* weights) SHOAL_INLINE {
    Vec sums[Rows];
    SHOAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      sums[r] = load_some(out[r] + column, left);
      SHOAL_UNROLL
      for (int j = 0; j < kPassRanks; ++j) sums[r] = fma(factors[r][j], weights[j], sums[r]);
    }
    SHOAL_UNROLL
    for (int r = 0; r < Rows; ++r) store_some(out[r] + column, left, sums[r]);
  });
}

template <class T>
struct LoraTask {
  LoraMatrix<T> a, b;
  float scale;
  int rows;
  const float* x[kLoraRows];
  float* out[kLoraRows];

  template <int Rows = kLoraRows>
  void run(const LoraTask& next) const {
    if constexpr (Rows > 1) {
      if (rows < Rows) return run<Rows - 1>(next);
    }
    constexpr int64_t kRoom = round_up(kLoraRows, kLanes / kPassRanks);  // for each rank
    float* low = scratch(round_up(a.rank, kPassRanks) * kRoom);
    for (int64_t j = 0, end = kPassRanks; j < a.rank; j = end, end += kPassRanks) {
      lora_shrink<Rows>(x, a.from(j), end < a.rank ? a.from(end) : b, low + j * kRoom);
    }
    for (int64_t j = 0, end = kPassRanks; j < b.rank; j = end, end += kPassRanks) {
      lora_expand<Rows>(low + j * kRoom, scale, b.from(j), end < b.rank ? b.from(end) : next.a, out);
    }
  }
};

// x is [tokens, parts, inputs]. A token whose slot is negative is left as it is.
template <class T>
void add_lora(Pool& pool, Strided x, LoraStack<T> stack, const int32_t* slots, float* out,
              int64_t tokens) {
  static thread_local std::vector<std::vector<int32_t>> tokens_by_slot;
  static thread_local std::vector<LoraTask<T>> own_tasks;
  auto& groups = tokens_by_slot;
  auto& tasks = own_tasks;  // the caller's, whichever thread reads them
  groups.resize(std::max<size_t>(groups.size(), stack.slots));
  for (auto& group : groups) group.clear();
  for (int32_t token = 0; token < tokens; ++token) {
    if (slots[token] >= 0) groups[slots[token]].push_back(token);
  }
  tasks.clear();
  for (int64_t slot = 0; slot < stack.slots; ++slot) {
    const std::vector<int32_t>& group = groups[slot];
    for (size_t first = 0; first < group.size(); first += kLoraRows) {
      for (int64_t part = 0; part < stack.parts; ++part) {
        const int64_t index = slot * stack.parts + part, rank = stack.ranks[index];
        const int64_t start = stack.starts[part], width = stack.starts[part + 1] - start;
        if (!rank || !width) continue;
        LoraTask<T>& task = tasks.emplace_back();
        task.a = {stack.a + index * stack.most_rank * stack.inputs, rank, stack.inputs, stack.inputs};
        task.b = {stack.b + slot * stack.most_rank * stack.outputs + start, rank, width, stack.outputs};
        task.scale = stack.scales[index];
        task.rows = std::min<size_t>(kLoraRows, group.size() - first);
        for (int r = 0; r < task.rows; ++r) {
          task.x[r] = x.at(group[first + r], part);
          task.out[r] = out + group[first + r] * stack.outputs + start;
        }
      }
    }
  }
  const int64_t count = tasks.size();
  pool.run(count, [&](int64_t i) { tasks[i].run(tasks[std::min(i + 1, count - 1)]); });
}

}  // namespace shoal::SHOAL_ISA
