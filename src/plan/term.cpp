#include "plan/term.h"

#include <algorithm>
#include <utility>

namespace attention_grid {
namespace {

using Step = Expression::Step;

int count_rules(const Term& term) {
  int count = term.is_leaf() ? 1 : 0;
  for (const Term& operand : term.operands) count += count_rules(operand);
  return count;
}

// Merges `other` into `band` if the result is one band.
bool absorb(Term& band, const Term& other, Step step) {
  if (!band.is(Rule::Kind::band) || !other.is(Rule::Kind::band)) return false;
  const Span a = band.rule.range({});
  const Span b = other.rule.range({});
  const bool apart = !a.empty() && !b.empty() && (a.end < b.begin || b.end < a.begin);
  if (step == Step::either && apart) return false;
  const Span offsets = step == Step::both ? overlap(a, b) : hull(a, b);
  band.rule.numbers[0] = -offsets.begin;
  band.rule.numbers[1] = offsets.end - 1;
  return true;
}

void add_operand(Term& parent, const Term& operand) {
  if (operand.join == parent.join) {
    for (const Term& inner : operand.operands) add_operand(parent, inner);
  } else if (std::ranges::none_of(parent.operands, [&](Term& earlier) {
               return absorb(earlier, operand, parent.join);
             })) {
    parent.operands.push_back(operand);
  }
}

std::vector<Term> join(const std::vector<Term>& left, const std::vector<Term>& right, Step step,
                       const Checker& check) {
  check.within("the number of branches in pattern",
               static_cast<int64_t>(left.size() * right.size()), 1, kMaxBranches);
  std::vector<Term> branches;
  for (const Term& a : left) {
    for (const Term& b : right) {
      Term term{step, {}, {}};
      add_operand(term, a);
      add_operand(term, b);
      check.within("the number of rules in pattern", count_rules(term), 1, kMaxRules);
      branches.push_back(std::move(term.operands.size() == 1 ? term.operands[0] : term));
    }
  }
  return branches;
}

void push(Expression& expression, const Term& term) {
  if (term.is_leaf()) {
    expression.rules[expression.rule_count++] = term.rule;
    expression.steps[expression.step_count++] = Step::next_rule;
  }
  for (const Term& operand : term.operands) {
    push(expression, operand);
    if (&operand != term.operands.data()) expression.steps[expression.step_count++] = term.join;
  }
}

}  // namespace

std::vector<Term> read_branches(const Pattern& pattern, const View& mask, const Scores& scores,
                                const Checker& check) {
  using Kind = Pattern::Kind;
  const auto leaf = [&](const Pattern::Node& node) {
    return std::vector{Term{Step::next_rule, read_rule(node, scores, check), {}}};
  };
  std::vector<std::vector<Term>> stack;
  for (const Pattern::Node& node : pattern.nodes()) {
    if (node.kind != Kind::both && node.kind != Kind::either && node.kind != Kind::branches) {
      stack.push_back(leaf(node));
      continue;
    }
    const std::vector<Term> right = std::move(stack.back());
    stack.pop_back();
    std::vector<Term>& left = stack.back();
    if (node.kind == Kind::branches) {
      left.insert(left.end(), right.begin(), right.end());
      check.within("the number of branches in pattern", std::ssize(left), 1, kMaxBranches);
    } else {
      left = join(left, right, node.kind == Kind::both ? Step::both : Step::either, check);
    }
  }
  if (stack.empty()) stack.push_back(leaf({Kind::window, {kMaxLength, kMaxLength}, {}}));
  if (!mask) return std::move(stack.back());
  return join(stack.back(), leaf({Kind::mask, {}, {mask, {}}}), Step::both, check);
}

void intersect(Expression& expression, const Term& term) {
  const bool first = expression.rule_count == 0;
  push(expression, term);
  if (!first) expression.steps[expression.step_count++] = Step::both;
}

}  // namespace attention_grid
