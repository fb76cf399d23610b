// Asynchronous copies from global to shared memory, and fragment loads from shared memory.
#pragma once

#include "backend/cuda/ptx/thread.h"

namespace attention_grid::cuda::ptx {

/// An offset into the block's shared memory.
AG_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Reads global memory that no thread of the kernel writes.
AG_DEVICE int32_t load_constant(const int32_t* from) { return __ldg(from); }

/// Starts to bring a line of 128 bytes into the L2 cache.
AG_DEVICE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

/// Starts a copy of 16 aligned bytes.
AG_DEVICE void copy_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from));
}

/// Unless `exists`, writes zeros and does not touch `from`.
AG_DEVICE void copy_async(uint32_t to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 16 : 0));
}

/// Waits for all copies that this thread started.
AG_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

AG_DEVICE uint32_t load_word(uint32_t address) {
  return *static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
}

/// Loads four 8 x 8 matrices of 16-bit elements. Lane 8m + r passes the address of row r of matrix
/// m; lane 4g + t receives elements (g, 2t) and (g, 2t + 1) of each, or (2t, g) and (2t + 1, g)
/// when transposed.
template <bool kTransposed>
AG_DEVICE void load_matrices(uint32_t (&to)[4], uint32_t row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

}  // namespace attention_grid::cuda::ptx
