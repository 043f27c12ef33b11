#include "thread_pool.h"

#include <chrono>

namespace shoal {
namespace {

// Longer than the gap between two decode steps, shorter than a scheduler's time slice.
constexpr auto kSpinTime = std::chrono::microseconds(1500);

}  // namespace

int64_t Pool::Share::claim(bool from_front) {
  uint64_t seen = range.load();
  while (true) {
    const uint64_t first = seen >> 32, end = seen & 0xffffffff;
    if (first == end) return -1;
    if (range.compare_exchange_weak(seen, from_front ? seen + (1ull << 32) : seen - 1)) {
      return from_front ? first : end - 1;
    }
  }
}

template <class Condition, class Work>
void Pool::Gate::wait(Condition holds, Work meanwhile) {
  if (holds()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (holds()) return;
      meanwhile();
      relax();
    }
    std::this_thread::yield();  // the thread we wait for may be queued on this very core
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, holds);
  --sleepers_;
}

void Pool::Gate::wake() {
  if (sleepers_ == 0) return;
  // Taking the lock ensures that no sleeper is between its last check and its sleep.
  mutex_.lock();
  mutex_.unlock();
  changed_.notify_all();
}

Pool::Pool(int threads) : shares_(threads) {
  for (int self = 1; self < threads; ++self) workers_.emplace_back([this, self] { work(self); });
}

Pool::~Pool() {
  closing_ = true;
  job_posted_.wake();
  for (auto& worker : workers_) worker.join();
}

void Pool::dispatch(int64_t count, const void* task, Invoke invoke) {
  if (count <= 1 || workers_.empty()) {
    for (int64_t i = 0; i < count; ++i) invoke(task, i);
    return;
  }
  task_ = task;
  invoke_ = invoke;
  unfinished_ = count;
  const uint64_t threads = shares_.size();
  for (uint64_t i = 0; i < threads; ++i) {
    shares_[i].range = (count * i / threads) << 32 | (count * (i + 1) / threads);
  }
  ++jobs_posted_;
  job_posted_.wake();
  drain(0);
  job_finished_.wait([this] { return unfinished_ == 0; }, [this] { read_ahead(0); });
}

void Pool::drain(size_t self) {
  int64_t finished = 0;
  for (size_t i = 0; i < shares_.size(); ++i) {
    Share& share = shares_[(self + i) % shares_.size()];
    // A claim keeps its job alive, so task_ is read only after one, however late this thread is.
    for (int64_t index; (index = share.claim(i == 0)) >= 0; ++finished) invoke_(task_, index);
  }
  if (finished && (unfinished_ -= finished) == 0) job_finished_.wake();
}

void Pool::read_ahead(size_t self) {
  shares_[self].readahead.advance(next_weight_, self, threads());
}

void Pool::work(size_t self) {
  uint64_t jobs_seen = 0;
  while (true) {
    job_posted_.wait([&] { return jobs_posted_ != jobs_seen || closing_; }, [&] { read_ahead(self); });
    if (closing_) return;
    jobs_seen = jobs_posted_;
    drain(self);
  }
}

}  // namespace shoal
