// Sums and maxima over groups of neighbouring lanes. These are warp-wide calls, `lanes` is a power
// of two, and each lane of a group gets the same bits.
#pragma once

#include <cmath>

#include "backend/cuda/ptx/warp.h"

namespace attention_grid::cuda {

/// How many lanes share a row of a tensor-core fragment.
inline constexpr int kRowLanes = 4;

AG_DEVICE float sum_across(int lanes, float value) {
  for (int distance = 1; distance < lanes; distance *= 2) value += ptx::exchange(value, distance);
  return value;
}

AG_DEVICE float max_across(int lanes, float value) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = fmaxf(value, ptx::exchange(value, distance));
  }
  return value;
}

}  // namespace attention_grid::cuda
