// The host version of src/backend/cuda/ptx/lanes.h.
#pragma once

#include <numeric>

#include "backend/cuda/ptx/warp.h"

namespace attention_grid::cuda::ptx {

inline int fresh_thread() { return static_cast<int>(threadIdx.x); }

template <class T>
T from_lane(T value, int source) {
  return values_of_all_lanes(value)[source];
}

inline int32_t warp_sum(int32_t value) {
  const auto all = values_of_all_lanes(value);
  return std::accumulate(all.begin(), all.end(), 0);
}

inline bool elect_one() { return lane() == 0; }

}  // namespace attention_grid::cuda::ptx
