// The host version of src/backend/cuda/ptx/tma.h.
#pragma once

#include "backend/cuda/ptx/mbarrier.h"

namespace attention_grid::cuda::ptx {

struct TensorMap {
  Strided tensor;
  Extents extents;
  int rows = 0;
};

/// The 128-byte swizzle.
inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

inline void fence_async_shared() {}
inline void fence_async_global() {}

inline void load_box(uint32_t to, const TensorMap& map, int32_t column, int32_t row, int32_t head,
                     int32_t batch, Barrier& barrier) {
  if (to % 1024 != 0) host::fault("a box does not start where the swizzle does");
  for (int chunk = 0; chunk < 8 * map.rows; ++chunk) {
    const int32_t i = row + chunk / 8;
    const int32_t j = column + chunk % 8 * 8;
    const bool exists = batch < map.extents.batch && head < map.extents.heads &&
                        i < map.extents.rows && j < map.extents.columns;
    copy_async(swizzled(to + 16 * chunk),
               exists ? map.tensor.at<uint16_t>(batch, head, i, j) : nullptr, exists);
  }
  barrier.expect_copies(128 * map.rows);
}

struct PendingSum {
  float* to;
  const float* from;
  std::size_t count;
};

inline std::array<std::vector<PendingSum>, 1024> pending_sums;

template <class T>
void add_bulk(T* to, const T& from) {
  pending_sums[threadIdx.x].push_back(
      {reinterpret_cast<float*>(to), reinterpret_cast<const float*>(&from), sizeof(T) / 4});
}

inline void wait_bulk() {
  for (const PendingSum& sum : pending_sums[threadIdx.x]) {
    for (std::size_t i = 0; i < sum.count; ++i) sum.to[i] += sum.from[i];
  }
  pending_sums[threadIdx.x].clear();
}

inline void wait_bulk_read() { wait_bulk(); }

}  // namespace attention_grid::cuda::ptx
