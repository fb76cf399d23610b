// Sums in global memory of 16 x 8 accumulator fragments.
//
// Lane 4g + t of a fragment holds (row g, column 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
// Its 128 floats are stored so that each instruction covers whole cache lines: lane by lane from
// compute capability 9.0 on, which adds four floats at once, and value by value before.
#pragma once

#include "backend/cuda/ptx/warp.h"

namespace attention_grid::cuda::ptx {

AG_DEVICE void add_fragment(float* sums, const float (&values)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + 4 * lane()),
               "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
#else
  AG_UNROLL
  for (int i = 0; i < 4; ++i) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sums + 32 * i + lane()), "f"(values[i]));
  }
#endif
}

/// Reads rows `g` and `g` + 8 of a stored fragment. Not a warp-wide call.
AG_DEVICE void read_fragment_rows(const float* sums, int g, float (&rows)[2][8]) {
  AG_UNROLL
  for (int i = 0; i < 4; ++i) {
#if __CUDA_ARCH__ >= 900
    const float4 x = reinterpret_cast<const float4*>(sums)[4 * g + i];
    rows[0][2 * i] = x.x, rows[0][2 * i + 1] = x.y, rows[1][2 * i] = x.z, rows[1][2 * i + 1] = x.w;
#else
    const float4 x = reinterpret_cast<const float4*>(sums)[8 * i + g];
    float* row = rows[i / 2] + i % 2;
    row[0] = x.x, row[2] = x.y, row[4] = x.z, row[6] = x.w;
#endif
  }
}

}  // namespace attention_grid::cuda::ptx
