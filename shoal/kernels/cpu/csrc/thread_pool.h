#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "readahead.h"

namespace shoal {

// One turn of a spinning wait.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Runs numbered tasks on a fixed set of threads, the caller among them.
//
// Threads claim tasks, and a job ends when its tasks are done, not when every thread has checked
// in. So a thread that has lost its core to another process delays one task at most.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int64_t threads() const { return shares_.size(); }

  // Calls task(0) ... task(count - 1), and returns when all have finished. One caller at a time.
  template <class Task>
  void run(int64_t count, const Task& task) {
    dispatch(count, &task, [](const void* t, int64_t i) { (*static_cast<const Task*>(t))(i); });
  }

  // From now on, a thread that waits prefetches this.
  void expect(const WeightArrays& weight) { next_weight_.set(weight); }

 private:
  using Invoke = void (*)(const void* task, int64_t index);

  // One thread's unclaimed tasks, as first << 32 | end. Its owner takes from the front, and so
  // walks memory in order; the others take from the back once their own share is gone.
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};
    int64_t claim(bool from_front);  // -1 when empty
    alignas(128) Readahead readahead;  // only its owner's
  };

  // A place to wait for a condition: briefly by spinning, then asleep.
  class Gate {
   public:
    template <class Condition, class Work>
    void wait(Condition holds, Work meanwhile);
    void wake();

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<int> sleepers_{0};
  };

  void dispatch(int64_t count, const void* task, Invoke invoke);
  void drain(size_t self);
  void work(size_t self);
  void read_ahead(size_t self);

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* task_ = nullptr;
  Invoke invoke_ = nullptr;
  alignas(128) std::atomic<uint64_t> jobs_posted_{0};
  std::atomic<bool> closing_{false};
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) Gate job_posted_;
  Gate job_finished_;
  NextWeight next_weight_;
};

}  // namespace shoal
