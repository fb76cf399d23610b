#include <algorithm>
#include <span>

#include "plan/mask_expr.h"

namespace attention_grid {
namespace {

using Kind = Rule::Kind;
using Role = Structure::Role;
using Step = MaskProgram::Step;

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
  const std::span<const MaskExpr> alternatives = expr.under(Step::either);
  const auto shared = std::ranges::count_if(alternatives, &MaskExpr::is_shared);
  const auto near = std::ranges::find_if_not(alternatives, &MaskExpr::is_shared);
  const bool has_near = near != alternatives.end();
  if (structure.has_shared || (shared == 0 && !structure.subtracts) ||
      std::ssize(alternatives) - shared > 1 || (has_near && !near->is_interval())) {
    return false;
  }
  structure.has_shared = true;
  structure.has_near = has_near;
  structure.splits_shared =
      has_near && !(near->is(Kind::band) && near->rule.numbers[0] == kMaxLength);
  for (const MaskExpr& alternative : alternatives) {
    structure.splits_shared |= alternative.is(Kind::global);
    for (const MaskExpr& factor : alternative.under(Step::both)) {
      add_rule(structure, factor.rule, alternative.is_shared() ? Role::shared : Role::near);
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
  return aligned && !spec.may_scatter && !spec.structure.sorts_queries &&
         !spec.structure.sorts_keys &&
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
  const std::span<const MaskExpr> sides = branch.under(Step::without);
  if (sides.size() == 2) {
    structure.subtracts = true;
    add_union(structure, sides[1]);
    structure.splits_shared = false;
  }
  for (const MaskExpr& factor : sides[0].under(Step::both)) {
    if (factor.is(Kind::band)) {
      narrow_band(spec.band, factor.rule);
    } else if (factor.is_factor()) {
      add_rule(structure, factor.rule, Role::factor);
    } else if (!add_union(structure, factor)) {
      intersect(spec.rest, factor);
    }
  }
  structure.sorts_queries &= band.queries > kMostUnsortedQueries;

  const TableGrid sequences{band.lengths ? scores.batch : 1, 1};
  spec.structure_grid = widen(sequences, structure.rules, structure.count, scores);
  spec.grid = widen(spec.structure_grid, spec.rest.rules, spec.rest.rule_count, scores);
  spec.may_scatter = band.queries > kCell &&
                     std::any_of(structure.rules, structure.rules + structure.count,
                                 [](const Rule& rule) { return rule.kind == Kind::intervals; });
  spec.whole_cells = has_whole_cells(spec);
  return spec;
}

}  // namespace attention_grid
