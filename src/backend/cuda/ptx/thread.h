// What every kernel starts from. The tests replace each header of this folder with a host version.
#pragma once

#include "core/portable.h"

#define AG_DEVICE __device__ __forceinline__
#define AG_OUT_OF_LINE __device__ __noinline__
#define AG_UNROLL _Pragma("unroll")
#define AG_NO_UNROLL _Pragma("unroll 1")

namespace attention_grid::cuda::ptx {

/// The block's dynamic shared memory.
template <class T>
AG_DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

}  // namespace attention_grid::cuda::ptx
