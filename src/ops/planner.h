// Checks what a call says about visibility, and compiles it to plans.
#pragma once

#include <memory>
#include <vector>

#include "attention_grid/attention.h"
#include "core/call.h"
#include "plan/mask_expr.h"

namespace attention_grid {

struct KeptPlan;

/// The tensor without its first `count` batch entries. An absent one stays absent.
Strided from_batch(Strided tensor, int64_t count);

class Planner {
 public:
  /// Reads `pattern`, `causal`, `top_left`, `mask` and `kv_lengths`, for scores of these extents.
  Planner(const AttentionInputs& inputs, Extents scores, const Checker& check);

  /// One for each branch of the pattern, or two where its union has been split.
  int passes() const { return branches_.empty() ? 1 : static_cast<int>(branches_.size()); }

  /// Whether a plan may have tables with an entry for each key of each sequence, padding included,
  /// which of_sequences() would spare.
  bool pays_for_padding() const;

  /// For `count` of the sequences from `first` on, none of which has more than `longest` keys.
  Planner of_sequences(int64_t first, int64_t count, int64_t longest) const;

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
