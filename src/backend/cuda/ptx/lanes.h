// More exchanges among the lanes of a warp, for the warps of a specialised block. All lanes must
// make each call together.
#pragma once

#include "backend/cuda/ptx/warp.h"

namespace attention_grid::cuda::ptx {

/// threadIdx.x, read anew. The compiler then keeps nothing that derives from it across a loop,
/// which a warp with few registers cannot afford.
AG_DEVICE int fresh_thread() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

template <class T>
AG_DEVICE T from_lane(T value, int source) {
  return __shfl_sync(kAllLanes, value, source);
}

AG_DEVICE int32_t warp_sum(int32_t value) { return __reduce_add_sync(kAllLanes, value); }

/// True in one lane, the same each time. Unlike after a test of the lane number, the compiler knows
/// that one thread runs, and needs no loop around instructions that take uniform registers.
AG_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "elect.sync _|p, 0xffffffff;\n"
      "selp.u32 %0, 1, 0, p;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
}

}  // namespace attention_grid::cuda::ptx
