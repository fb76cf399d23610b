// The host version of src/backend/cuda/ptx/tma.h.
#pragma once

#include "backend/cuda/ptx/mbarrier.h"

namespace attention_grid::cuda::ptx {

/// What the host's cuTensorMapEncodeTiled writes.
struct alignas(64) TensorMap {
  const std::byte* data;
  uint64_t sizes[4];
  uint64_t strides[3];  ///< In bytes.
  uint32_t box_rows;
};

/// The 128-byte swizzle.
inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

struct ProxyFence {
  template <class Lanes>
  static void run(const Lanes& /*lanes*/) {
    proxies::fence();
  }
};

/// A fence covers only its own thread's accesses, so here all lanes must make it together.
inline void fence_async_shared() {
  ProxyFence fence;
  host::meet_warp(fence);
}

inline void fence_async_global() {
  unfenced_acquire[threadIdx.x] = unfenced_sum[threadIdx.x] = false;
}

/// Coordinates have no sign here, so that negative ones lie outside too.
inline void load_box(uint32_t to, const TensorMap& map, uint32_t column, uint32_t row,
                     uint32_t head, uint32_t batch, Barrier& barrier) {
  if (to % 1024 != 0) host::fault("a box does not start where the swizzle does");
  proxies::async_access(barrier.address(), Use::write);
  for (uint32_t chunk = 0; chunk < 8 * map.box_rows; ++chunk) {
    const uint64_t i = row + chunk / 8;
    const uint64_t j = column + chunk % 8 * 8;
    const bool exists =
        j < map.sizes[0] && i < map.sizes[1] && head < map.sizes[2] && batch < map.sizes[3];
    const uint64_t offset =
        2 * j + i * map.strides[0] + head * map.strides[1] + batch * map.strides[2];
    proxies::async_access(to + 16 * chunk, Use::write);
    copy_async(swizzled(to + 16 * chunk), exists ? map.data + offset : nullptr, exists);
    pending_copies[threadIdx.x].back().by_tma = true;
  }
  barrier.expect_copies(128 * map.box_rows);
}

struct PendingSum {
  float* to;
  const float* from;
  std::size_t count;
};

inline std::array<std::vector<PendingSum>, 1024> pending_sums;

template <class T>
void add_bulk(T* to, const T& from) {
  if (unfenced_acquire[threadIdx.x]) host::fault("no proxy fence between a counter and a bulk sum");
  proxies::async_read_of_stores(shared_address(&from), sizeof(T));
  pending_sums[threadIdx.x].push_back(
      {reinterpret_cast<float*>(to), reinterpret_cast<const float*>(&from), sizeof(T) / 4});
}

inline void wait_bulk() {
  for (const PendingSum& sum : pending_sums[threadIdx.x]) {
    for (std::size_t i = 0; i < sum.count; ++i) sum.to[i] += sum.from[i];
    unfenced_sum[threadIdx.x] = true;
  }
  pending_sums[threadIdx.x].clear();
}

inline void wait_bulk_read() { wait_bulk(); }

}  // namespace attention_grid::cuda::ptx
