// What ListBackward and BlockBackward, for the two forms of a Selection, have in common.
//
// Their jobs meet the keys in no common order, so an OrderedReduction cannot order them. Workers
// share a chain in *waves* of two loops instead. In the first, the jobs write what is theirs alone,
// and put aside their terms of the sums that they have in common. The second divides those sums
// among the workers, who add the terms in the order in which a single thread would.
#pragma once

#include "backend/cpu/attention/gradient.h"

namespace attention_grid::cpu::AG_TARGET {

/// The jobs that add to one KV head of one sequence.
struct SelectedChain {
  int64_t head_group;  ///< The first of them.
  KeySums sums;

  /// Each query slot has sums of its own for the gradient of the sinks.
  AG_INLINE KeySums sums_at(const Problem& problem, int32_t slot) const {
    KeySums own = sums;
    if (own.sinks != nullptr) own.sinks += slot * problem.batch * problem.heads;
    return own;
  }
};

}  // namespace attention_grid::cpu::AG_TARGET
