// Checks what a call says about visibility, and compiles it to plans.
#pragma once

#include <memory>
#include <vector>

#include "attention_grid/attention.h"
#include "core/call.h"
#include "plan/mask_expr.h"

namespace attention_grid {

struct KeptPlan;

class Planner {
 public:
  /// Reads `pattern`, `causal`, `top_left`, `mask` and `kv_lengths`, for scores of these extents.
  Planner(const AttentionInputs& inputs, Extents scores, const Checker& check);

  /// One for each branch of the pattern, or two where its union has been split.
  int passes() const { return branches_.empty() ? 1 : static_cast<int>(branches_.size()); }

  /// For scores with at least one query. The plan's tables belong to `call`. If that has a
  /// PlanCache they may be the cache's, and then last only until the next plan is asked for. A
  /// caller whose kernels take a Selection gives `group`, the number of heads for each KV head.
  Plan plan(int pass, Call& call, int32_t group = 0) const;

  /// The part of each plan that gives the queries' positions.
  Plan band(Call& call) const;

  /// Writes out every pair, as WriteDense says. Returns a plan that gives the queries' positions.
  Plan write_dense(const Strided& target, Call& call) const;

  /// A branch of `pattern` and `mask`, but for a band that the constructor has taken out.
  MaskProgram definition(int pass) const;

 private:
  Extents scores_;
  Plan band_;
  Strided lengths_;
  std::vector<MaskExpr> branches_;                ///< Empty when the band says everything.
  mutable std::shared_ptr<const KeptPlan> kept_;  ///< Another thread may drop it from the cache.
};

}  // namespace attention_grid
