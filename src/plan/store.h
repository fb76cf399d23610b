// What a PlanCache holds.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "attention_grid/plan_cache.h"
#include "core/call.h"
#include "plan/key.h"

namespace attention_grid {

/// A plan on the host that owns its tables. It does not change once it is made.
struct KeptPlan {
  using Build = Plan (*)(const PlanSpec&, Call&);

  /// Builds it on the threads of `executor`, which it does not use again.
  KeptPlan(PlanKey from, Build build, Executor* executor);

  PlanKey key;
  Call tables;
  Plan plan;
  std::size_t bytes;
};

class PlanStore {
 public:
  /// The plan of `spec`, which was made from `branch` and `scores`. Null if it is not worth
  /// keeping; it then counts as built, since the caller builds it.
  std::shared_ptr<const KeptPlan> find_or_build(const MaskExpr& branch, const PlanSpec& spec,
                                                Extents scores, KeptPlan::Build build,
                                                const Call& call);

 private:
  friend class PlanCache;

  struct Entry {
    std::shared_ptr<const KeptPlan> kept;
    std::vector<const void*> sources;  ///< Those of its key that have not been released.
  };

  /// Makes the plan of `key` the first, if there is one. These three need the mutex.
  bool move_to_front(const PlanKey& key);
  std::size_t bytes() const;
  void evict();

  std::atomic<std::size_t> max_bytes_ = 0;
  std::atomic<int64_t> built_ = 0;
  std::atomic<int64_t> insertions_ = 0;
  std::mutex mutex_;  ///< For what follows. No plan is built while it is held.
  int64_t reused_ = 0;
  std::list<Entry> entries_;  ///< The one that was used last comes first.
};

}  // namespace attention_grid
