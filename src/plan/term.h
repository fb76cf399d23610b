// A checked pattern as one tree of intersections and unions for each branch.
#pragma once

#include <vector>

#include "attention_grid/pattern.h"
#include "core/check.h"
#include "plan/recipe.h"

namespace attention_grid {

/// The most branches in a pattern.
inline constexpr int kMaxBranches = 64;

/// No operand has its parent's `join`, and bands that make one band have been merged.
struct Term {
  Expression::Step join = Expression::Step::next_rule;  ///< next_rule marks a leaf.
  Rule rule;
  std::vector<Term> operands;

  bool is_leaf() const { return join == Expression::Step::next_rule; }
  bool is(Rule::Kind kind) const { return is_leaf() && rule.kind == kind; }
};

/// What a pattern is applied to.
struct Scores {
  Extents extents;
  bool top_left = false;
};

/// Checks one rule's arguments.
Rule read_rule(const Pattern::Node& node, const Scores& scores, const Checker& check);

/// The branches of `pattern`, each intersected with `mask` if that is given.
std::vector<Term> read_branches(const Pattern& pattern, const View& mask, const Scores& scores,
                                const Checker& check);

/// Intersects `expression` with `term`.
void intersect(Expression& expression, const Term& term);

/// Splits a branch, which is to be intersected with the plan `band`.
Recipe make_recipe(const Term& branch, const Plan& band, Extents scores);

}  // namespace attention_grid
