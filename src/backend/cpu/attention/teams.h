// Which chains of the backward pass add to the same entries of a broadcast bias's gradient.
#pragma once

#include "backend/cpu/attention/accumulators.h"

namespace attention_grid::cpu::AG_TARGET {

/// The chains of a *team* have such entries in common, and go one after another. Without that bias,
/// each chain is a team. A large one is cut into *shards*, which count as teams of their own: the
/// first adds to the gradient, and the others to copies of it.
class Teams {
 public:
  /// A chain has `runs` runs. `adds_once` says that they add to an entry once for each of its
  /// pairs, and `cost` is that of all chains.
  Teams(const Problem& problem, const Strided& gradient, int64_t runs, bool adds_once, double cost,
        Call& call);

  AG_INLINE int64_t count() const { return p_.batch * p_.kv_heads / members_; }
  AG_INLINE int64_t members() const { return members_; }

  Chain chain(int64_t team, int64_t member, int64_t slot) const;

  /// What a chain adds to.
  Strided sums(Chain chain) const;

  /// These precede and follow all chains.
  void clear(int workers) const;
  void add_copies(int workers) const;

 private:
  Strided sums_of_shard(int64_t shard) const;
  void for_each_strip(int workers, const auto& body) const;

  const Problem& p_;
  const Strided& gradient_;
  const Call& call_;
  Extents size_ = {};
  int64_t batch_;  // The sequences of a team before it is cut,
  int64_t heads_;  // and its KV heads.
  int64_t shards_ = 1;
  int64_t members_;
  int64_t joined_ = 1;  // So many neighbouring shards are added up first.
  Real* copies_ = nullptr;
};

}  // namespace attention_grid::cpu::AG_TARGET
