// Prints the rates for peers.py's floor as JSON, from bare loops on every core.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

#define SHOAL_BEGIN_TARGET(features)  // -march=native does it
#define QUOTE(...) #__VA_ARGS__
#define STRING(...) QUOTE(__VA_ARGS__)
#include STRING(isa/SHOAL_ISA.h)

using namespace shoal::SHOAL_ISA;

const int kThreads = std::thread::hardware_concurrency();

// In billions a second, at the best of several tries, where each thread does `count`.
template <class Work>
double rate(double count, Work work) {
  double best = 0;
  for (int attempt = 0; attempt < 9; ++attempt) {
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int i = 1; i < kThreads; ++i) threads.emplace_back(work, i);
    work(0);
    for (auto& thread : threads) thread.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    best = std::max(best, count * kThreads / taken.count() / 1e9);
  }
  return best;
}

thread_local Ints kept[12];  // results, which the compiler must therefore compute

// Operations, where step(sums, x, weights) adds `products` to each lane.
template <class Sum = Ints, class Step>
double arithmetic(int products, Step step) {
  constexpr int kSums = 12, kTurns = 10'000'000;
  return rate(2.0 * products * kLanes * kSums * kTurns, [&](int seed) {
    volatile int32_t unknown = seed + 1;  // so that the compiler can't merge two sums
    const int32_t x = unknown;
    const Sum weights = (Sum)splat(x);
    Sum sums[kSums];
#pragma GCC unroll 12
    for (int i = 0; i < kSums; ++i) sums[i] = (Sum)splat(unknown);
    for (int turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 12
      for (int i = 0; i < kSums; ++i) sums[i] = step(sums[i], x, weights);
    }
#pragma GCC unroll 12
    for (int i = 0; i < kSums; ++i) std::memcpy(kept + i, sums + i, sizeof(Ints));
  });
}

constexpr size_t kBytes = size_t{1} << 30;

const char* filled_memory() {
  char* memory = (char*)mmap(0, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
#ifdef MADV_HUGEPAGE
  madvise(memory, kBytes, MADV_HUGEPAGE);
#endif
  return (char*)std::memset(memory, 1, kBytes);
}

// Processors differ in how many streams they read fastest.
template <size_t kStreams>
double bandwidth(const char* memory) {
  const size_t each = (kBytes / kThreads / kStreams - 4096) / 64 * 64;
  return rate(each * kStreams, [&](int thread) {
    for (size_t at = 0; at < each; at += 64) {
#pragma GCC unroll 16
      for (size_t stream = 0; stream < kStreams; ++stream) {
        const char* line = memory + (thread * kStreams + stream) * each + at;
        __builtin_prefetch(line + 2048, 0, 2);
        (void)*(volatile const char*)line;
      }
    }
  });
}

int main() {
  const double floats = arithmetic<Vec>(1, [](Vec s, int32_t, Vec w) { return fma(w, w, s); });
  double shorts = arithmetic(2, [](Ints s, int32_t x, Ints w) { return add_pairs(s, x, w); });
#ifdef SHOAL_HAS_WINOGRAD
  const auto mixed = [](Ints s, int32_t x, Ints w) {
    return add_pairs(add_pairs_of_sums(s, w, w, w, w), x, w);
  };
  shorts = std::max(shorts, arithmetic(6, mixed));
#endif
#ifdef SHOAL_QUAD_OFFSET
  const double bytes = arithmetic(4, [](Ints s, int32_t x, Ints w) { return add_quads(s, x, w); });
#else
  const double bytes =
      arithmetic(4, [](Ints s, int32_t x, Ints w) { return add_half_quads(s, x, w); });
#endif
  const char* memory = filled_memory();
  const double reading = std::max({bandwidth<1>(memory), bandwidth<2>(memory), bandwidth<4>(memory),
                                   bandwidth<8>(memory), bandwidth<16>(memory)});
  std::printf(R"({"bandwidth": %.1f, "arithmetic": %.0f, "int16_gain": %.2f, "byte_gain": %.2f)",
              reading, floats, shorts / floats, bytes / floats);
#ifdef __AVX512BF16__
  // Only for comparison: no kernel uses it.
  const double halves = arithmetic<Vec>(2, [](Vec s, int32_t, Vec w) {
    asm("vdpbf16ps %1, %1, %0" : "+v"(s) : "v"(w));
    return s;
  });
  std::printf(R"(, "bf16_gain": %.2f)", halves / floats);
#endif
  std::puts("}");
}
