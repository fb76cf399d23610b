// Large blocks come fresh from the system, and a fault for each small page costs more than filling
// it.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace attention_grid {

inline constexpr std::size_t kHugePage = 1 << 21;

/// For host memory that is about to be written in full. The advice is only that, so a refusal does
/// not matter.
inline void prefer_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, block, bytes) != nullptr) {
    madvise(block, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace attention_grid
