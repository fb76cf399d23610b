// A checked pattern as one tree of intersections and unions for each branch.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "attention_grid/pattern.h"
#include "core/call.h"
#include "core/check.h"
#include "plan/spec.h"

namespace attention_grid {

/// The most branches in a pattern.
inline constexpr int kMaxBranches = 64;

/// So few queries share one tile in any order.
inline constexpr int32_t kMostUnsortedQueries = 16;

/// No operand has its parent's `join`, and bands that make one band have been merged. Only the
/// root may be a `without`.
struct MaskExpr {
  MaskProgram::Step join = MaskProgram::Step::next_rule;  ///< next_rule marks a leaf.
  Rule rule;
  std::vector<MaskExpr> operands;

  bool is_leaf() const { return join == MaskProgram::Step::next_rule; }
  bool is(Rule::Kind kind) const { return is_leaf() && rule.kind == kind; }

  /// Its operands if `step` joins them, and else itself alone.
  std::span<const MaskExpr> under(MaskProgram::Step step) const {
    return join == step ? std::span<const MaskExpr>(operands) : std::span(this, 1);
  }

  /// Whether it is an intersection with a rule that wants a plan of its own form.
  bool has_own_form() const {
    return std::ranges::any_of(under(MaskProgram::Step::both), [](const MaskExpr& factor) {
      return factor.is(Rule::Kind::selected) || factor.is(Rule::Kind::axis);
    });
  }

  /// Whether it can have each role in a Structure: factor, shared and near.
  bool is_factor() const { return is_leaf() && rule.kind < Rule::Kind::global; }
  bool is_shared() const { return is(Rule::Kind::prefix) || is(Rule::Kind::global); }
  bool is_interval() const {
    return std::ranges::all_of(under(MaskProgram::Step::both), [](const MaskExpr& factor) {
      return factor.is_leaf() && factor.rule.is_interval();
    });
  }
};

/// The intersection or union of one or more operands.
MaskExpr combine(MaskProgram::Step step, std::span<const MaskExpr> operands);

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

/// A neighbourhood is the intersection of one rule for each axis.
std::vector<Rule> read_axes(const Pattern::Node& node, const Scores& scores, const Checker& check);

/// The rules of the first neighbourhood among `factors`, or none.
std::span<const MaskExpr> first_neighborhood(std::span<const MaskExpr> factors);

/// The branches of `pattern`, each intersected with `mask` if that is given.
std::vector<MaskExpr> read_branches(const Pattern& pattern, const View& mask, const Scores& scores,
                                    const Checker& check);

/// The same pairs. A branch with a union that would need cells, such as window | buckets, becomes
/// two that need none, where that is possible and the scores are large enough to gain by it.
std::vector<MaskExpr> split_unions(std::vector<MaskExpr> branches, Extents scores);

/// Intersects `program` with `expr`.
void intersect(MaskProgram& program, const MaskExpr& expr);

/// Intersects the band of `plan` with a rule that is a band.
inline void narrow_band(Plan& plan, const Rule& band) {
  plan.left = lesser(plan.left, band.numbers[0]);
  plan.right = lesser(plan.right, band.numbers[1]);
}

/// Splits a branch, which is to be intersected with the plan `band`. For kernels that take a
/// Selection, `group` is the number of heads for each KV head; for others it is 0.
PlanSpec make_spec(const MaskExpr& branch, const Plan& band, Extents scores, int32_t group = 0);

/// Builds a plan of the form `key_lists` or `query_lists`, on the host.
Plan build_selection(const PlanSpec& spec, Call& call);

}  // namespace attention_grid
