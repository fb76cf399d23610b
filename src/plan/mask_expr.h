// A checked pattern as one tree of intersections and unions for each branch.
#pragma once

#include <vector>

#include "attention_grid/pattern.h"
#include "core/check.h"
#include "plan/spec.h"

namespace attention_grid {

/// The most branches in a pattern.
inline constexpr int kMaxBranches = 64;

/// No operand has its parent's `join`, and bands that make one band have been merged.
struct MaskExpr {
  MaskProgram::Step join = MaskProgram::Step::next_rule;  ///< next_rule marks a leaf.
  Rule rule;
  std::vector<MaskExpr> operands;

  bool is_leaf() const { return join == MaskProgram::Step::next_rule; }
  bool is(Rule::Kind kind) const { return is_leaf() && rule.kind == kind; }
};

/// What a pattern is applied to.
struct Scores {
  Extents extents;
  bool top_left = false;
};

/// Whether a node joins the two expressions before it. The others are rules.
inline bool is_operator(Pattern::Kind kind) {
  using enum Pattern::Kind;
  return kind == both || kind == either || kind == branches;
}

/// Checks one rule's arguments.
Rule read_rule(const Pattern::Node& node, const Scores& scores, const Checker& check);

/// The branches of `pattern`, each intersected with `mask` if that is given.
std::vector<MaskExpr> read_branches(const Pattern& pattern, const View& mask, const Scores& scores,
                                    const Checker& check);

/// Intersects `program` with `expr`.
void intersect(MaskProgram& program, const MaskExpr& expr);

/// Intersects the band of `plan` with a rule that is a band.
inline void narrow_band(Plan& plan, const Rule& band) {
  plan.left = lesser(plan.left, band.numbers[0]);
  plan.right = lesser(plan.right, band.numbers[1]);
}

/// Splits a branch, which is to be intersected with the plan `band`.
PlanSpec make_spec(const MaskExpr& branch, const Plan& band, Extents scores);

}  // namespace attention_grid
