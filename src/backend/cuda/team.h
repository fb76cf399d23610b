// The Team of core/team.h as a block of threads.
#pragma once

#include "backend/cuda/runtime.h"
#include "core/team.h"

namespace attention_grid::cuda {

class BlockTeam {
 public:
  static constexpr int kMostThreads = 256;

  AG_DEVICE explicit BlockTeam(int32_t size) : size_(size) {}

  AG_DEVICE static int32_t member() { return static_cast<int32_t>(threadIdx.x); }
  AG_DEVICE int32_t size() const { return size_; }
  AG_DEVICE static void sync() { __syncthreads(); }

  /// After the round at distance d, a member holds the result of the 2d members that end with it.
  template <class T, class Join>
  AG_DEVICE Scanned<T> scan(T own, T none, const Join& join) const {
    static_assert(sizeof(T) <= kMostTeamBytes);
    T* held = &ptx::shared_memory<T>();
    for (int32_t distance = 1;; distance *= 2) {
      sync();
      held[member()] = own;
      sync();
      if (distance >= size_) return {member() > 0 ? held[member() - 1] : none, held[size_ - 1]};
      if (member() >= distance) own = join(held[member() - distance], own);
    }
  }

 private:
  int32_t size_;
};

template <class Body>
__global__ void __launch_bounds__(BlockTeam::kMostThreads, 1)
    run_team(const __grid_constant__ Loop<Body> loop) {
  loop.body(BlockTeam(static_cast<int32_t>(loop.count)), int64_t{blockIdx.x});
}

/// Calls `body(team, row)` on a block for each row, with threads enough for `columns` items.
template <class Body>
void for_each_team(int64_t rows, int32_t columns, const Call& call, const Body& body) {
  const int threads = round_up(clamped(columns, 1, +BlockTeam::kMostThreads), 32);
  launch(run_team<Body>, {rows, threads, threads * kMostTeamBytes}, call, {threads, body});
}

}  // namespace attention_grid::cuda
