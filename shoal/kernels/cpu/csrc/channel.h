#pragma once

#include <atomic>
#include <cstdint>

namespace shoal {

// Rounds of messages among processes, through memory that they all map. In a round, each sender
// writes one message, and each receiver reads whichever of them it wants, in place.
//
// A sender has two slots, which it uses in turn. So it waits only for receivers two rounds behind.
class Channel {
 public:
  // This process's number among the senders, and among the receivers, is -1 if it isn't one.
  // The memory starts out as zeros.
  Channel(uintptr_t memory, int64_t slot_bytes, int senders, int receivers, int sender,
          int receiver, double spin_seconds, double patience_seconds);

  static int64_t bytes_needed(int64_t slot_bytes, int senders, int receivers);

  void* begin_sending(int64_t bytes);
  void end_sending();
  const void* message_from(int sender);  // good until `end_receiving`
  void end_receiving();

  // From any thread: makes this process's waits throw.
  void close() { is_closed_ = true; }

  const int64_t slot_bytes;
  const int senders, receivers, sender, receiver;

 private:
  struct alignas(128) Counter {
    std::atomic<uint32_t> rounds, sleepers;
    void advance();
  };

  void wait(Counter& counter, uint32_t rounds);
  char* slot(int sender, uint32_t round) const;

  Counter *const sent_, *const received_;
  char* const slots_;
  const double spin_seconds_, patience_seconds_;
  uint32_t own_sent_ = 0, own_received_ = 0;
  std::atomic<bool> is_closed_{false};
};

}  // namespace shoal
