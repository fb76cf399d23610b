#include "plan/planner.h"

#include <stdexcept>

#include "portable/ops.h"

namespace attention_grid {

Planner::Planner(const AttentionInputs& inputs, Extents scores, const Checker& check)
    : scores_(scores) {
  band_.queries = static_cast<int32_t>(scores.rows);
  band_.keys = static_cast<int32_t>(scores.columns);
  band_.top_left = inputs.top_left;
  if (inputs.causal) band_.right = 0;
  if (inputs.mask) throw std::runtime_error("attention: masks are not implemented");
  for (const Pattern::Node& node : inputs.pattern.nodes()) {
    if (node.kind == Pattern::Kind::causal) {
      band_.right = lesser(band_.right, 0);
    } else if (node.kind == Pattern::Kind::window) {
      band_.left = static_cast<int32_t>(clamped<int64_t>(node.numbers[0], -kMaxLength, band_.left));
      band_.right =
          static_cast<int32_t>(clamped<int64_t>(node.numbers[1], -kMaxLength, band_.right));
    } else if (node.kind != Pattern::Kind::both) {
      throw std::runtime_error("attention: this pattern is not implemented");
    }
  }
  if (!inputs.kv_lengths) return;
  lengths_ = check.input("kv_lengths", inputs.kv_lengths, kIntegers, {Axis::batch(scores.batch)});
  for (int64_t b = 0; check.on_host() && b < scores.batch; ++b) {
    check.within("each of kv_lengths", lengths_.integer(b, 0), 0, band_.keys);
  }
}

Plan Planner::plan(int /*pass*/, Call& call) const {
  Plan plan = band_;
  if (lengths_) {
    plan.lengths = {
        portable_ops(call.device()).clamp_lengths(lengths_, scores_.batch, plan.keys, call), 1};
  }
  return plan;
}

}  // namespace attention_grid
