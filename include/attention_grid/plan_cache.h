// Plan once, run many times.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace attention_grid {

/// Keeps the plans of patterns between the CPU calls that name it in their Context.
///
/// A plan is kept with a copy of the tensors that it was built from, and serves a call only if that
/// call's rules, sizes and tensor contents equal them. So it is never stale, the tensors may be
/// changed or freed between calls, and results are the same bit for bit. Any number of threads may
/// use one cache at once. Its memory comes from the heap, not from the Context's allocator.
class PlanCache {
 public:
  static constexpr std::size_t kDefaultMaxBytes = std::size_t{64} << 20;
  static constexpr std::size_t kMaxPlans = 64;

  /// A pattern has a plan for each branch. Bands, such as causal and window, need none.
  struct Info {
    std::int64_t built = 0;   ///< Plans built so far, kept or not.
    std::int64_t reused = 0;  ///< Times that a kept plan has served.
    std::size_t plans = 0;    ///< Plans kept now.
    std::size_t bytes = 0;    ///< Their memory, with the copies of their tensors.
  };

  /// Past `max_bytes` or kMaxPlans, it drops the plans that were used longest ago.
  explicit PlanCache(std::size_t max_bytes = kDefaultMaxBytes);
  ~PlanCache();
  PlanCache(const PlanCache&) = delete;
  PlanCache& operator=(const PlanCache&) = delete;

  Info info() const;

  /// How many plans it has ever kept. This and the next take no lock.
  std::int64_t insertions() const;
  std::size_t max_bytes() const;

  /// 0 drops every plan and keeps no more. A call that is running keeps its own until it returns.
  void set_max_bytes(std::size_t max_bytes);

  /// Says that the tensors in this memory are gone. A plan is dropped with the last of those that
  /// it was built from. This frees memory early; no result depends on it.
  void release(const void* memory, std::size_t bytes);

 private:
  friend class Planner;
  std::unique_ptr<class PlanStore> store_;
};

}  // namespace attention_grid
