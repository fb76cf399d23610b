// Exchanges among the 32 lanes of a warp. All lanes must make each call together.
#pragma once

#include "backend/cuda/ptx/thread.h"

namespace attention_grid::cuda::ptx {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

AG_DEVICE int lane() { return static_cast<int>(threadIdx.x % 32); }

/// The value of lane `lane() ^ distance`.
template <class T>
AG_DEVICE T exchange(T value, int distance) {
  return __shfl_xor_sync(kAllLanes, value, distance);
}

/// The lanes that pass the same value.
AG_DEVICE uint32_t match(uint32_t value) { return __match_any_sync(kAllLanes, value); }

AG_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
AG_DEVICE int32_t warp_min(int32_t value) { return __reduce_min_sync(kAllLanes, value); }
AG_DEVICE int32_t warp_max(int32_t value) { return __reduce_max_sync(kAllLanes, value); }
AG_DEVICE uint32_t warp_or(uint32_t value) { return __reduce_or_sync(kAllLanes, value); }
AG_DEVICE void sync_warp() { __syncwarp(); }

}  // namespace attention_grid::cuda::ptx
