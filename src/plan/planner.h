// Checks what a call says about visibility, and compiles it to plans.
#pragma once

#include "attention_grid/attention.h"
#include "core/call.h"
#include "core/check.h"
#include "plan/plan.h"

namespace attention_grid {

class Planner {
 public:
  /// Reads `pattern`, `causal`, `top_left`, `mask` and `kv_lengths`, for scores of these extents.
  Planner(const AttentionInputs& inputs, Extents scores, const Checker& check);

  /// One for each branch of the pattern.
  int passes() const { return 1; }

  /// The plan's tables belong to `call`.
  Plan plan(int pass, Call& call) const;

 private:
  Extents scores_;
  Plan band_;
  Strided lengths_;
};

}  // namespace attention_grid
