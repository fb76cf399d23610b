// Barriers of compute capability 9.0. A barrier in shared memory ends a phase when all of its
// arrivals and all of the bytes that were announced to it have come.
#pragma once

#include "backend/cuda/ptx/copy.h"

namespace attention_grid::cuda::ptx {

class Barrier {
 public:
  AG_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  AG_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// Keeps the phase open until bulk copies have delivered `bytes` more.
  AG_DEVICE void expect(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Keeps the phase open until this thread's cp.async copies so far have landed.
  AG_DEVICE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// Waits for the end of a phase of that parity. The phase before the first counts as ended.
  AG_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n"
        "}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  AG_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

/// Hardware barrier `id` (0 is that of __syncthreads) among `threads` threads.
AG_DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

AG_DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// A counter in global memory by which one block waits for what another wrote before it.
AG_DEVICE int32_t load_acquire(const int32_t* counter) {
  int32_t value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

AG_DEVICE void increment_release(int32_t* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

}  // namespace attention_grid::cuda::ptx
