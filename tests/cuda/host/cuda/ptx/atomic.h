// The host version of src/cuda/ptx/atomic.h.
#pragma once

#include "cuda/ptx/warp.h"

namespace attention_grid::cuda::ptx {

inline void add_fragment(float* sums, const float (&values)[4]) {
  for (int i = 0; i < 4; ++i)
    sums[(lane() / 4 + i / 2 * 8) * 8 + lane() % 4 * 2 + i % 2] += values[i];
}

inline void read_fragment_rows(const float* sums, int g, float (&rows)[2][8]) {
  for (int i = 0; i < 16; ++i) rows[i / 8][i % 8] = sums[(g + i / 8 * 8) * 8 + i % 8];
}

}  // namespace attention_grid::cuda::ptx
