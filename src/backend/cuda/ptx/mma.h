// The tensor-core product of Ampere and later, on fragments laid out as in the PTX manual.
#pragma once

#include "backend/cuda/ptx/thread.h"

namespace attention_grid::cuda::ptx {

/// c (16 x 8) += a (16 x depth) . b (depth x 8). The depth is 16 for bf16 and f16. For f32 it is 8,
/// and only the upper 19 bits of each operand (tf32) take part.
template <DType kType>
AG_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define AG_MMA(shape, type)                                                           \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == DType::bf16) {
    AG_MMA("m16n8k16", "bf16");
  } else if constexpr (kType == DType::f16) {
    AG_MMA("m16n8k16", "f16");
  } else {
    AG_MMA("m16n8k8", "tf32");
  }
#undef AG_MMA
}

}  // namespace attention_grid::cuda::ptx
