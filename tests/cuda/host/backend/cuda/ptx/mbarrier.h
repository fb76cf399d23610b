// The host version of src/backend/cuda/ptx/mbarrier.h. Copies land as late as they may: when the
// phase that waits for them ends.
#pragma once

#include <map>
#include <vector>

#include "backend/cuda/ptx/copy.h"
#include "backend/cuda/ptx/warp.h"

namespace attention_grid::cuda::ptx {

struct NamedBarrier {
  int arrived = 0;
  int phase = 0;
};

inline std::array<NamedBarrier, 16> named_barriers;

/// By the address of their barrier.
inline std::map<uint32_t, std::vector<PendingCopy>> awaited_copies;

/// By thread, since its last proxy fence for global memory: whether it has read a counter, and
/// whether a bulk sum of its own has ended.
inline std::array<bool, 1024> unfenced_acquire;
inline std::array<bool, 1024> unfenced_sum;

class Barrier {
 public:
  void init(int arrivals) {
    arrivals_ = missing_ = static_cast<uint8_t>(arrivals);
    parity_ = 0;
    bytes_ = 0;
    unfenced_acquire = unfenced_sum = {};
    named_barriers = {};  // A block sets up its barriers before it uses any.
    proxies::begin_following();
    proxies::generic_access(address(), Use::write);
  }

  void arrive() {
    proxies::arrive(address());
    if (--missing_ > 0) return;
    if (bytes_ != 0) host::fault("a barrier was promised other bytes than were sent");
    for (const PendingCopy& copy : awaited_copies[address()]) {
      std::memcpy(host::running.shared + copy.to, copy.bytes.data(), copy.bytes.size());
      if (!copy.by_tma) proxies::land_copy(address(), copy.to);
    }
    proxies::end_phase(address());
    awaited_copies.erase(address());
    missing_ = arrivals_;
    parity_ ^= 1;
  }

  void expect(uint32_t bytes) { bytes_ += bytes; }

  /// Takes over the copies of this thread, which bulk copies count as `bytes`.
  void expect_copies(uint32_t bytes = 0) {
    std::vector<PendingCopy>& own = pending_copies[threadIdx.x];
    std::vector<PendingCopy>& all = awaited_copies[address()];
    all.insert(all.end(), own.begin(), own.end());
    own.clear();
    bytes_ -= bytes;
  }

  void wait(uint32_t parity) const {
    host::wait_as_warp([&] { return parity_ != parity; });
    proxies::observe(address());
  }

  uint32_t address() const { return shared_address(this); }

 private:
  uint32_t bytes_;
  uint8_t arrivals_;
  uint8_t missing_;
  uint8_t parity_;
};

inline void named_arrive(int id, int threads) {
  NamedBarrier& barrier = named_barriers.at(id);
  proxies::arrive(~id);
  if (++barrier.arrived < threads) return;
  barrier = {0, barrier.phase + 1};
  proxies::end_phase(~id);
}

inline void named_sync(int id, int threads) {
  const int phase = named_barriers.at(id).phase;
  named_arrive(id, threads);
  host::wait_as_warp([&] { return named_barriers.at(id).phase != phase; });
  proxies::observe(~id);
}

/// Blocks run one after another, so only a warp of the same block can still change the counter.
inline int32_t load_acquire(const int32_t* counter) {
  host::wait_as_warp([] { return true; });
  unfenced_acquire[threadIdx.x] = true;
  return *counter;
}

inline void increment_release(int32_t* counter) {
  if (unfenced_sum[threadIdx.x]) host::fault("no proxy fence between a bulk sum and its report");
  ++*counter;
}

}  // namespace attention_grid::cuda::ptx
