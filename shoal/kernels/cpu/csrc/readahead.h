// What a thread does with its idle time: it prefetches the start of its share of the next matmul.
//
// A decode step waits on memory, which would otherwise rest during every norm, and whenever one
// thread finishes before another.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

namespace shoal {

// A weight's codes and any scales, by address. As strips.h has it, each array is two halves, and a
// task reads an equal part of both.
struct WeightArrays {
  int64_t codes, codes_bytes, scales, scales_bytes, tasks;
};

// The next matmul's weight, as one thread tells the others. They may read a mixture of two, which
// does no harm: prefetching any address is safe.
class alignas(128) NextWeight {
 public:
  void set(const WeightArrays& weight) {
    const auto [codes, codes_bytes, scales, scales_bytes, tasks] = weight;
    const int64_t words[] = {codes, codes_bytes, scales, scales_bytes, tasks};
    // The codes last, since a change in them tells readers to begin anew.
    for (size_t i = words_.size(); i--;) words_[i].store(words[i], std::memory_order_release);
  }
  int64_t codes() const { return words_[0]; }
  WeightArrays get() const { return {words_[0], words_[1], words_[2], words_[3], words_[4]}; }

 private:
  std::array<std::atomic<int64_t>, 5> words_{};
};

// One thread's progress.
class Readahead {
 public:
  // Prefetches a few more cache lines.
  void advance(const NextWeight& next, int64_t thread, int64_t threads) {
    if (next.codes() != weight_.codes) begin(next.get(), thread, threads);
    if (done_ >= end_) return;
    for (int64_t half = 0; half < 2; ++half) {
      const int64_t first = half * weight_.codes_bytes / 2 + done_;
      for (int64_t byte = 0; byte < kTurnBytes; byte += 64) prefetch(weight_.codes + first + byte);
      prefetch(weight_.scales + static_cast<int64_t>(first * scales_ratio_));
    }
    done_ += kTurnBytes;
  }

 private:
  // Of each half: in one turn, and in all, which the L2 cache must hold.
  static constexpr int64_t kTurnBytes = 256, kMostBytes = 128 << 10;

  static void prefetch(int64_t at) { __builtin_prefetch(reinterpret_cast<char*>(at), 0, 2); }

  void begin(const WeightArrays& weight, int64_t thread, int64_t threads) {
    weight_ = weight;
    const int64_t task_bytes = weight.codes_bytes / 2 / std::max<int64_t>(weight.tasks, 1);
    done_ = weight.tasks * thread / threads * task_bytes;
    end_ = std::min(done_ + kMostBytes, weight.tasks * (thread + 1) / threads * task_bytes);
    scales_ratio_ = weight.scales_bytes / std::max<double>(weight.codes_bytes, 1);
  }

  WeightArrays weight_{};
  int64_t done_ = 0, end_ = 0;  // within a half
  double scales_ratio_ = 0;
};

}  // namespace shoal
