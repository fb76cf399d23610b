// The host version of src/backend/cuda/ptx/atomic.h.
#pragma once

#include "backend/cuda/ptx/warp.h"

namespace attention_grid::cuda::ptx {

inline void add_fragment(float* sums, const float (&values)[4]) {
  for (int i = 0; i < 4; ++i) sums[4 * lane() + i] += values[i];
}

inline void read_fragment_rows(const float* sums, int g, float (&rows)[2][8]) {
  for (int i = 0; i < 16; ++i)
    rows[i / 8][i % 8] = sums[16 * g + i % 8 / 2 * 4 + i / 8 * 2 + i % 2];
}

}  // namespace attention_grid::cuda::ptx
