// The roles in a block. One warpgroup, the producer, reads the plan and fills buffers in shared
// memory. Two more, the consumers, each compute 64 rows from those buffers and know no plan.
#pragma once

#include "backend/cuda/ptx/lanes.h"
#include "backend/cuda/ptx/tma.h"

namespace attention_grid::cuda::sm90 {

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupRows = 64;
inline constexpr int kProducerWarps = 4;
inline constexpr int kConsumerWarps = 8;
inline constexpr int kThreads = 32 * (kProducerWarps + kConsumerWarps);

/// The rows, queries forward and keys backward, that a block keeps while the others stream by.
inline constexpr int kBlockRows = 2 * kGroupRows;

/// A block starts with 168 registers for each thread, so the three warpgroups share 504.
template <int kProducerRegisters>
inline constexpr int kConsumerRegisters = (504 - kProducerRegisters) / 2;

inline constexpr int kProducerBarrier = 1;
inline constexpr int kTurnBarriers = 2;

/// Tells the compiler that all lanes hold the same value, which then can live in a uniform
/// register, as the descriptors of wgmma must.
template <class T>
AG_DEVICE T uniform(T value) {
  return ptx::from_lane(value, 0);
}

AG_DEVICE int warp_index() { return uniform(static_cast<int>(threadIdx.x / 32)); }

/// Makes one arrival for all lanes of the warp.
AG_DEVICE void arrive_as_warp(ptx::Barrier& barrier) {
  ptx::sync_warp();
  if (ptx::lane() == 0) barrier.arrive();
}

/// Guards `kStages` buffers that are used in turn: use number n takes buffer n % kStages.
template <int kStages>
class Ring {
 public:
  AG_DEVICE void init() {
    for (ptx::Barrier& barrier : full_) barrier.init(kProducerWarps);
    for (ptx::Barrier& barrier : empty_) barrier.init(kConsumerWarps);
  }

  /// Waits until the buffer is free. Each producer warp then arrives at the returned barrier.
  AG_DEVICE ptx::Barrier& acquire(uint32_t n) {
    empty_[n % kStages].wait((n / kStages + 1) % 2);
    return full_[n % kStages];
  }

  /// Waits until the buffer is full. cp.async writes through the generic proxy, while wgmma and the
  /// next TMA load use the async one. The fence between them stands here, since the producer does
  /// not wait for its copies.
  AG_DEVICE void await(uint32_t n) {
    await_unfenced(n);
    ptx::fence_async_shared();
  }

  AG_DEVICE void await_unfenced(uint32_t n) { full_[n % kStages].wait(n / kStages % 2); }
  AG_DEVICE void release(uint32_t n) { arrive_as_warp(empty_[n % kStages]); }

 private:
  ptx::Barrier full_[kStages];
  ptx::Barrier empty_[kStages];
};

/// Lets the consumers start their products in turn, so that the tensor cores work for one while
/// the other takes exponentials.
class Turns {
 public:
  AG_DEVICE explicit Turns(int group) : group_(group) {
    if (group == 1) pass();
  }

  AG_DEVICE void take() const { ptx::named_sync(kTurnBarriers + group_, 2 * kGroupThreads); }
  AG_DEVICE void pass() const { ptx::named_arrive(kTurnBarriers + 1 - group_, 2 * kGroupThreads); }

 private:
  int group_;
};

/// What the consumers need to know of a piece of work.
struct Job {
  int32_t steps;  ///< Negative when there is no more work.
  int32_t batch;
  int32_t head;
  int32_t slice;
  int32_t rows[kBlockRows];  ///< Where each result goes; negative past the last slot.
};

}  // namespace attention_grid::cuda::sm90
