#include <algorithm>
#include <span>

#include "plan/mask_expr.h"

namespace attention_grid {
namespace {

using Kind = Rule::Kind;
using Role = Structure::Role;
using Step = MaskProgram::Step;

// So few queries share one tile in any order.
constexpr int32_t kMostUnsortedQueries = 16;

std::span<const MaskExpr> operands_under(Step step, const MaskExpr& expr) {
  return expr.join == step ? std::span<const MaskExpr>(expr.operands) : std::span(&expr, 1);
}

bool is_shared(const MaskExpr& expr) { return expr.is(Kind::prefix) || expr.is(Kind::global); }

bool is_interval(const MaskExpr& expr) {
  return std::ranges::all_of(operands_under(Step::both, expr), [](const MaskExpr& factor) {
    return factor.is_leaf() && factor.rule.is_interval();
  });
}

void add_rule(Structure& structure, const Rule& rule, Role role) {
  structure.rules[structure.count] = rule;
  structure.roles[structure.count++] = role;
  const bool both_sides = rule.is_group() || rule.kind == Kind::global ||
                          (rule.kind == Kind::dilated && rule.numbers[1] > 1);
  structure.sorts_queries |= both_sides || (rule.kind == Kind::keep && rule.first);
  structure.sorts_keys |= both_sides || (rule.kind == Kind::keep && rule.second);
}

// Takes a union of prefixes, global tokens and at most one interval, if it is the first.
bool add_union(Structure& structure, const MaskExpr& expr) {
  const std::span<const MaskExpr> alternatives = operands_under(Step::either, expr);
  const auto shared = std::ranges::count_if(alternatives, is_shared);
  const auto near = std::ranges::find_if_not(alternatives, is_shared);
  const bool has_near = near != alternatives.end();
  if (structure.has_shared || shared == 0 || std::ssize(alternatives) - shared > 1 ||
      (has_near && !is_interval(*near))) {
    return false;
  }
  structure.has_shared = true;
  structure.has_near = has_near;
  structure.splits_shared =
      has_near && !(near->is(Kind::band) && near->rule.numbers[0] == kMaxLength);
  for (const MaskExpr& alternative : alternatives) {
    structure.splits_shared |= alternative.is(Kind::global);
    for (const MaskExpr& factor : operands_under(Step::both, alternative)) {
      add_rule(structure, factor.rule, is_shared(alternative) ? Role::shared : Role::near);
    }
  }
  return true;
}

TableGrid widen(TableGrid grid, const Rule* rules, int32_t count, Extents scores) {
  for (const Rule& rule : std::span(rules, count)) {
    if ((rule.first.batch | rule.second.batch) != 0) grid.batch = scores.batch;
    if ((rule.first.head | rule.second.head) != 0 ||
        (rule.kind == Kind::dilated && rule.numbers[1] > 1)) {
      grid.heads = scores.heads;
    }
  }
  return grid;
}

bool has_whole_cells(const PlanSpec& spec) {
  const Plan& band = spec.band;
  const bool aligned = band.top_left || (!band.lengths && (band.keys - band.queries) % kCell == 0);
  return aligned && !spec.structure.sorts_queries && !spec.structure.sorts_keys &&
         std::ranges::all_of(std::span(spec.rest.rules, spec.rest.rule_count),
                             [](const Rule& rule) {
                               return rule.kind == Kind::blocks && rule.numbers[0] % kCell == 0;
                             });
}

}  // namespace

PlanSpec make_spec(const MaskExpr& branch, const Plan& band, Extents scores) {
  PlanSpec spec;
  spec.band = band;
  Structure& structure = spec.structure;
  for (const MaskExpr& factor : operands_under(Step::both, branch)) {
    if (factor.is(Kind::band)) {
      narrow_band(spec.band, factor.rule);
    } else if (factor.is_leaf() && factor.rule.kind < Kind::global) {
      add_rule(structure, factor.rule, Role::factor);
    } else if (!add_union(structure, factor)) {
      intersect(spec.rest, factor);
    }
  }
  structure.sorts_queries &= band.queries > kMostUnsortedQueries;

  const TableGrid sequences{band.lengths ? scores.batch : 1, 1};
  spec.structure_grid = widen(sequences, structure.rules, structure.count, scores);
  spec.grid = widen(spec.structure_grid, spec.rest.rules, spec.rest.rule_count, scores);
  spec.whole_cells = has_whole_cells(spec);
  return spec;
}

}  // namespace attention_grid
