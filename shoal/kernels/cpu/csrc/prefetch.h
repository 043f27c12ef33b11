// Prefetching a matmul's weights.
#pragma once

#include "strips.h"

namespace shoal::SHOAL_ISA {

constexpr int64_t kPrefetchLeadBytes = 3072, kPageBytes = 4096;

// Intel's own prefetcher follows each page by itself, and so fetches more from several at once.
inline bool reads_faster_across_pages() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// Prefetches for a tile of some `Rows`, as it reads each piece of its panels.
//
// A lone tile waits on memory, and fetches just ahead of itself. Several are bound by arithmetic,
// and share out the fetching of the next task's panels.
template <int64_t PieceBytes, int Rows>
class Prefetch {
 public:
  SHOAL_INLINE Prefetch(const Strip& strip, int64_t pieces, int64_t tile)
      : is_across_pages_(kMayCrossPages && strip.tiles() == 1 && reads_faster_across_pages()),
        step_(ceil_div(PieceBytes, strip.tiles())),
        piece_(strip.panels[0] * pieces) {
    offset_ = strip.tiles() > 1  ? (PieceBytes + tile * step_) * pieces
              : is_across_pages_ ? kPages * kPageBytes
                                 : kPrefetchLeadBytes;
  }

  SHOAL_INLINE void from(const void* panel) const {
    const char* first = static_cast<const char*>(panel) + offset_;
    if (is_across_pages_) return across_pages(first);
    __builtin_prefetch(first, 0, 2);
    if (step_ <= 64) return;
    SHOAL_UNROLL
    for (int64_t byte = 64; byte < PieceBytes; byte += 64) {
      if (byte < step_) __builtin_prefetch(first + byte, 0, 2);
    }
  }

  SHOAL_INLINE void advance() { offset_ += step_, ++piece_; }

 private:
  // A piece's worth of prefetching is a run of bytes from each of some pages.
  static constexpr int64_t kPages = std::clamp<int64_t>(PieceBytes / 64, 1, 4);
  static constexpr int64_t kRunBytes = PieceBytes / kPages;
  // Taller tiles have no register to spare.
  static constexpr bool kMayCrossPages = Rows <= 4 && kPages > 1 && kRunBytes % 64 == 0;

  SHOAL_INLINE void across_pages(const char* ahead) const {
    const int64_t run = piece_ % (kPageBytes / kRunBytes);
    const char* first = ahead - run * PieceBytes + run * kRunBytes;
    SHOAL_UNROLL
    for (int64_t page = 0; page < kPages; ++page) {
      SHOAL_UNROLL
      for (int64_t byte = 0; byte < kRunBytes; byte += 64) {
        __builtin_prefetch(first + page * kPageBytes + byte);
      }
    }
  }

  const bool is_across_pages_;
  const int64_t step_;
  int64_t offset_;
  uint64_t piece_;  // counted through the whole weight, so that the next strip carries on
};

}  // namespace shoal::SHOAL_ISA
