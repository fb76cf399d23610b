// Bulk copies by the tensor memory accelerator (TMA). One thread issues each.
#pragma once

#include "backend/cuda/ptx/mbarrier.h"

namespace attention_grid::cuda::ptx {

/// The driver's CUtensorMap.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

/// Orders ordinary accesses to shared memory before those of TMA and wgmma.
AG_DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Orders ordinary accesses to global memory and those of TMA, both ways.
AG_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// Copies one box of a four-dimensional map. What lies outside the tensor arrives as zeros.
AG_DEVICE void load_box(uint32_t to, const TensorMap& map, int32_t column, int32_t row,
                        int32_t head, int32_t batch, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(barrier.address())
      : "memory");
}

/// Adds the floats of `from`, in shared memory, to those of `to`, each atomically.
template <class T>
AG_DEVICE void add_bulk(T* to, const T& from) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(shared_address(&from)), "n"(sizeof(T))
      : "memory");
}

/// Waits until this thread's calls of add_bulk have read shared memory.
AG_DEVICE void wait_bulk_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

/// Waits until they have written global memory too.
AG_DEVICE void wait_bulk() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace attention_grid::cuda::ptx
