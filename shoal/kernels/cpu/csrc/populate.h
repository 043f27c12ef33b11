// Making memory resident ahead of the kernels that write it.
//
// A kernel's threads write side by side, so all would fault on the same huge page, and each would
// clear a copy of its own. Here each takes different pages.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "thread_pool.h"

namespace shoal {

using Arrays = std::vector<std::pair<int64_t, int64_t>>;  // each one's address, and a row's bytes

// Changes no byte. Before Linux 5.14, or elsewhere, the first writes still fault.
inline void populate_rows(Pool& pool, const Arrays& arrays, int64_t first, int64_t end) {
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack
  constexpr int64_t kHugePageBytes = 2 << 20;
  const int64_t page_bytes = sysconf(_SC_PAGESIZE);
  std::vector<std::pair<int64_t, int64_t>> pieces;  // each within one huge page
  for (const auto& [address, row_bytes] : arrays) {
    const int64_t stop = address + end * row_bytes;
    for (int64_t at = (address + first * row_bytes) & -page_bytes; at < stop;) {
      pieces.emplace_back(at, std::min(stop, (at | (kHugePageBytes - 1)) + 1));
      at = pieces.back().second;
    }
  }
  pool.run(pieces.size(), [&](int64_t index) {
    const auto [begin, stop] = pieces[index];
    madvise(reinterpret_cast<void*>(begin), stop - begin, kPopulateWrite);
  });
#endif
}

}  // namespace shoal
