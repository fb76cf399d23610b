#include "plan/mask_expr.h"

#include <algorithm>
#include <array>
#include <utility>

namespace attention_grid {
namespace {

using Step = MaskProgram::Step;

int count_rules(const MaskExpr& expr) {
  int count = expr.is_leaf() ? 1 : 0;
  for (const MaskExpr& operand : expr.operands) count += count_rules(operand);
  return count;
}

// Merges `other` into `band` if the result is one band.
bool absorb(MaskExpr& band, const MaskExpr& other, Step step) {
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

void add_operand(MaskExpr& parent, const MaskExpr& operand) {
  if (operand.join == parent.join) {
    for (const MaskExpr& inner : operand.operands) add_operand(parent, inner);
  } else if (std::ranges::none_of(parent.operands, [&](MaskExpr& earlier) {
               return absorb(earlier, operand, parent.join);
             })) {
    parent.operands.push_back(operand);
  }
}

std::vector<MaskExpr> join(const std::vector<MaskExpr>& left, const std::vector<MaskExpr>& right,
                           Step step, const Checker& check) {
  check.within("the number of branches in pattern",
               static_cast<int64_t>(left.size() * right.size()), 1, kMaxBranches);
  std::vector<MaskExpr> branches;
  for (const MaskExpr& a : left) {
    for (const MaskExpr& b : right) {
      branches.push_back(combine(step, std::array{a, b}));
      check.within("the number of rules in pattern", count_rules(branches.back()), 1, kMaxRules);
    }
  }
  return branches;
}

void push(MaskProgram& program, const MaskExpr& expr) {
  if (expr.is_leaf()) {
    program.rules[program.rule_count++] = expr.rule;
    program.steps[program.step_count++] = Step::next_rule;
  }
  for (const MaskExpr& operand : expr.operands) {
    push(program, operand);
    if (&operand != expr.operands.data()) program.steps[program.step_count++] = expr.join;
  }
}

}  // namespace

MaskExpr combine(Step step, std::span<const MaskExpr> operands) {
  MaskExpr expr{step, {}, {}};
  for (const MaskExpr& operand : operands) add_operand(expr, operand);
  return std::move(expr.operands.size() == 1 ? expr.operands[0] : expr);
}

std::vector<MaskExpr> read_branches(const Pattern& pattern, const View& mask, const Scores& scores,
                                    const Checker& check) {
  using Kind = Pattern::Kind;
  const auto leaf = [&](const Pattern::Node& node) {
    if (node.kind != Kind::neighborhood) {
      return std::vector{MaskExpr{Step::next_rule, read_rule(node, scores, check), {}}};
    }
    std::vector<MaskExpr> axes;
    for (const Rule& rule : read_axes(node, scores, check))
      axes.push_back({Step::next_rule, rule, {}});
    return std::vector{combine(Step::both, axes)};
  };
  std::vector<std::vector<MaskExpr>> stack;
  for (const Pattern::Node& node : pattern.nodes()) {
    if (!is_operator(node.kind)) {
      stack.push_back(leaf(node));
      continue;
    }
    const std::vector<MaskExpr> right = std::move(stack.back());
    stack.pop_back();
    std::vector<MaskExpr>& left = stack.back();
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

std::span<const MaskExpr> first_neighborhood(std::span<const MaskExpr> factors) {
  const auto is_axis = [](const MaskExpr& factor) { return factor.is(Rule::Kind::axis); };
  const auto begin = std::ranges::find_if(factors, is_axis);
  auto end = begin;
  // Each of its axes spans the tokens of one step along the axis before.
  for (int32_t tokens = begin == factors.end() ? 0 : begin->rule.keys;
       end != factors.end() && end - begin < 3 && is_axis(*end); ++end) {
    const WindowAxis axis = end->rule.axis();
    if (axis.size * axis.inner != tokens) break;
    tokens = axis.inner;
  }
  return {begin, end};
}

void intersect(MaskProgram& program, const MaskExpr& expr) {
  const bool first = program.rule_count == 0;
  push(program, expr);
  if (!first) program.steps[program.step_count++] = Step::both;
}

}  // namespace attention_grid
