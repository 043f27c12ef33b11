// Collectives among the processes on one host. See collectives/base.py for what each means.
#pragma once

#include "simd.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t kSumBlock = 8192;  // floats in one task
constexpr int64_t kHeaderFloats = 16;

inline float* begin_floats(Channel* channel, int64_t size) {
  return static_cast<float*>(channel->begin_sending(size * sizeof(float)));
}

inline const float* floats_from(Channel* channel, int64_t sender) {
  return static_cast<const float*>(channel->message_from(sender));
}

inline void post(Pool&, Channel* channel, const float* x, int64_t size) {
  std::copy_n(x, size, begin_floats(channel, size));
  channel->end_sending();
}

inline void all_reduce(Pool& pool, Channel* channel, float* x, int64_t size) {
  post(pool, channel, x, size);
  std::vector<const float*> parts(channel->senders);
  for (size_t rank = 0; rank < parts.size(); ++rank) parts[rank] = floats_from(channel, rank);
  pool.run(ceil_div(size, kSumBlock), [&](int64_t block) {
    for (int64_t i = block * kSumBlock; i < std::min((block + 1) * kSumBlock, size); i += kLanes) {
      Vec sum = load_some(parts[0] + i, size - i);
      for (size_t rank = 1; rank < parts.size(); ++rank) sum += load_some(parts[rank] + i, size - i);
      store_some(x + i, size - i, sum);
    }
  });
  channel->end_receiving();
}

// Each sender's [rows, its width], side by side in out[rows, total], unless that is null.
inline void join(Pool& pool, Channel* channel, const float* own, float* out, int64_t rows,
                 int64_t width, int64_t total) {
  float* message = begin_floats(channel, kHeaderFloats + rows * width);
  std::memcpy(message, &width, sizeof width);
  std::copy_n(own, rows * width, message + kHeaderFloats);
  channel->end_sending();
  for (int64_t rank = 0, column = 0; out && rank < channel->senders; ++rank) {
    const float* part = floats_from(channel, rank);
    const int64_t columns = load<int64_t>(part);
    pool.run(rows, [&](int64_t row) {
      std::copy_n(part + kHeaderFloats + row * columns, columns, out + row * total + column);
    });
    column += columns;
  }
  channel->end_receiving();
}

inline void broadcast(Pool& pool, Channel* channel, float* x, int64_t size) {
  if (channel->sender == 0) return post(pool, channel, x, size);
  std::copy_n(floats_from(channel, 0), size, x);
  channel->end_receiving();
}

// Each rank has posted its `block` tokens. A holder reads only those that chose its experts.
inline void receive_tokens(Pool&, Channel* channel, const int32_t* holders, float* out,
                           int64_t tokens, int64_t width, int64_t chosen, int64_t block) {
  for (int64_t token = 0; token < tokens; ++token) {
    if (!std::count(holders + token * chosen, holders + (token + 1) * chosen, channel->receiver)) {
      continue;
    }
    const float* row = floats_from(channel, token / block) + token % block * width;
    std::copy_n(row, width, out + token * width);
  }
  channel->end_receiving();
}

// The message has a row for each choice that went to this holder, in order.
inline void send_results(Pool&, Channel* channel, const float* rows, const int32_t* places,
                         const int32_t* holders, int64_t choices, int64_t width) {
  float* to = begin_floats(channel, choices * width);
  for (int64_t i = 0; i < choices; ++i) {
    if (holders[i] == channel->sender) to = std::copy_n(rows + places[i] * width, width, to);
  }
  channel->end_sending();
}

// The results of the choices from `first` up to `end`. A holder with none of them isn't waited for.
inline void receive_results(Pool&, Channel* channel, const int32_t* holders, float* rows,
                            int32_t* places, int64_t first, int64_t end, int64_t width) {
  std::vector<int64_t> passed(channel->senders);  // rows of each message
  for (int64_t i = 0; i < end; ++i) {
    const int64_t row = passed[holders[i]]++;
    if (i < first) continue;
    std::copy_n(floats_from(channel, holders[i]) + row * width, width, rows + (i - first) * width);
    places[i - first] = i - first;
  }
  channel->end_receiving();
}

}  // namespace shoal::SHOAL_ISA
