#include "ops/planner.h"

#include <algorithm>

#include "backend/backend.h"
#include "plan/kernels.h"
#include "plan/store.h"

namespace attention_grid {
namespace {

bool is_part_of_a_band(const Pattern::Node& node) {
  using Kind = Pattern::Kind;
  return node.kind == Kind::causal || node.kind == Kind::window || node.kind == Kind::both;
}

// A neighbourhood places every token of its grid, however few a sequence has.
bool has_axis(const MaskExpr& expr) {
  return expr.is(Rule::Kind::axis) || std::ranges::any_of(expr.operands, has_axis);
}

void skip_sequences(MaskExpr& expr, int64_t count) {
  expr.rule.first = from_batch(expr.rule.first, count);
  expr.rule.second = from_batch(expr.rule.second, count);
  for (MaskExpr& operand : expr.operands) skip_sequences(operand, count);
}

Plan build(const PlanSpec& spec, Call& call) {
  if (spec.form >= PlanSpec::Form::key_lists) return build_selection(spec, call);
  return Backend(call).kernels<PlanKernels>().build(spec, call);
}

}  // namespace

Strided from_batch(Strided tensor, int64_t count) {
  if (tensor) {
    tensor.data = static_cast<char*>(tensor.data) + count * tensor.batch * size_of(tensor.dtype);
  }
  return tensor;
}

Planner::Planner(const AttentionInputs& inputs, Extents scores, const Checker& check)
    : scores_(scores) {
  band_.queries = static_cast<int32_t>(scores.rows);
  band_.keys = static_cast<int32_t>(scores.columns);
  band_.top_left = inputs.top_left;
  if (inputs.causal) band_.right = 0;

  if (inputs.kv_lengths) {
    lengths_ = check.input("kv_lengths", inputs.kv_lengths, kIntegers, {Axis::batch(scores.batch)});
    for (int64_t b = 0; check.on_host() && b < scores.batch; ++b) {
      check.within("each of kv_lengths", lengths_.integer(b, 0), 0, band_.keys);
    }
  }
  if (inputs.mask || !std::ranges::all_of(inputs.pattern.nodes(), is_part_of_a_band)) {
    branches_ = split_unions(
        read_branches(inputs.pattern, inputs.mask, {scores, inputs.top_left}, check), scores);
    return;
  }
  for (const Pattern::Node& node : inputs.pattern.nodes()) {
    if (node.kind == Pattern::Kind::both) continue;
    narrow_band(band_, read_rule(node, {scores, inputs.top_left}, check));
  }
}

bool Planner::pays_for_padding() const {
  return lengths_ && !branches_.empty() && std::ranges::none_of(branches_, has_axis);
}

Planner Planner::of_sequences(int64_t first, int64_t count, int64_t longest) const {
  Planner part = *this;
  // With `top_left`, a rule reads the entry of a query's position even past the last key.
  part.scores_.columns = clamped(longest, lesser(scores_.rows, scores_.columns), scores_.columns);
  part.scores_.batch = count;
  part.band_.keys = static_cast<int32_t>(part.scores_.columns);
  part.lengths_ = from_batch(lengths_, first);
  for (MaskExpr& branch : part.branches_) skip_sequences(branch, first);
  return part;
}

Plan Planner::band(Call& call) const {
  Plan plan = band_;
  if (lengths_) {
    plan.lengths = {Backend(call).kernels<PlanKernels>().clamp_lengths(lengths_, scores_.batch,
                                                                       plan.keys, call),
                    1};
  }
  return plan;
}

Plan Planner::plan(int pass, Call& call, int32_t group) const {
  if (branches_.empty() || band_.keys == 0) return band(call);
  const PlanSpec spec = make_spec(branches_[pass], band(call), scores_, call.on_host() ? group : 0);
  if (spec.form == PlanSpec::Form::spans && spec.structure.count == 0 && spec.rest.rule_count == 0)
    return spec.band;
  kept_.reset();
  if (const PlanCache* cache = call.context().plans) {
    kept_ = cache->store_->find_or_build(branches_[pass], spec, scores_, build, call);
  }
  return kept_ ? kept_->plan : build(spec, call);
}

Plan Planner::write_dense(const Strided& target, Call& call) const {
  const Plan positions = band(call);
  for (int pass = 0; pass < passes(); ++pass) {
    Backend(call).kernels<PlanKernels>().write_dense(
        {positions, definition(pass), target, scores_, pass == 0}, call);
  }
  return positions;
}

MaskProgram Planner::definition(int pass) const {
  const Rule everything{Rule::Kind::band, band_.keys, {kMaxLength, kMaxLength}, {}, {}};
  MaskProgram program;
  intersect(program, branches_.empty() ? MaskExpr{MaskProgram::Step::next_rule, everything, {}}
                                       : branches_[pass]);
  return program;
}

}  // namespace attention_grid
