#include <algorithm>
#include <span>

#include "plan/mask_expr.h"

namespace attention_grid {
namespace {

using Kind = Rule::Kind;
using Form = PlanSpec::Form;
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

// Cells cost a bit and a lane's work for every pair. So lists win while a query sees few keys, or
// if heads that share them fill the lanes.
Form form_for(const Rule& selected, const Plan& band, int32_t group) {
  constexpr int32_t kLanes = 16;
  const int64_t keys = int64_t{selected.numbers[0]} * selected.numbers[1];
  if (group == 0 || keys >= band.keys) return Form::spans;
  if (band.queries <= kMostUnsortedQueries) return Form::key_lists;
  if (selected.numbers[0] >= kLanes &&
      int64_t{band.queries} * (selected.numbers[1] + 1) <= kMaxLength) {
    return Form::query_lists;
  }
  const int32_t sharing = selected.first.head == 0 ? lesser(group, kLanes) : 1;
  return keys * kLanes < int64_t{band.keys} * sharing ? Form::key_lists : Form::spans;
}

// Chooses the form, and returns the factors that lead it.
std::span<const MaskExpr> choose_form(PlanSpec& spec, std::span<const MaskExpr> factors,
                                      int32_t group) {
  for (const MaskExpr& factor : factors) {
    if (!factor.is(Kind::selected)) continue;
    spec.form = form_for(factor.rule, spec.band, group);
    spec.leaders[0] = factor.rule;
    if (spec.form == Form::spans) continue;
    spec.group = group;
    return {&factor, 1};
  }
  const std::span<const MaskExpr> axes = first_neighborhood(factors);
  if (axes.empty() || spec.band.queries <= kMostUnsortedQueries) return {};
  spec.form = Form::strips;
  std::ranges::fill(spec.leaders, Rule{Kind::axis, spec.band.keys, {1, 1, 1, 1, 1}, {}, {}});
  spec.leaders[0] = axes.front().rule;
  if (axes.size() == 3) spec.leaders[1] = axes[1].rule;
  if (axes.size() > 1) spec.leaders[2] = axes.back().rule;
  return axes;
}

// Leaves all but the band and the leaders to `rest`.
void add_rest(PlanSpec& spec, std::span<const MaskExpr> sides, std::span<const MaskExpr> leaders) {
  for (const MaskExpr& factor : sides[0].under(Step::both)) {
    if (factor.is(Kind::band)) {
      narrow_band(spec.band, factor.rule);
    } else if (std::ranges::none_of(leaders, [&](const MaskExpr& x) { return &x == &factor; })) {
      intersect(spec.rest, factor);
    }
  }
  if (sides.size() == 1) return;
  if (spec.rest.rule_count == 0) {
    intersect(
        spec.rest,
        {Step::next_rule, {Kind::band, spec.band.keys, {kMaxLength, kMaxLength}, {}, {}}, {}});
  }
  intersect(spec.rest, sides[1]);
  spec.rest.steps[spec.rest.step_count - 1] = Step::without;
}

void add_structure(PlanSpec& spec, std::span<const MaskExpr> sides) {
  Structure& structure = spec.structure;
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
}

}  // namespace

PlanSpec make_spec(const MaskExpr& branch, const Plan& band, Extents scores, int32_t group) {
  PlanSpec spec;
  spec.band = band;
  Structure& structure = spec.structure;
  const std::span<const MaskExpr> sides = branch.under(Step::without);
  const std::span<const MaskExpr> leaders = choose_form(spec, sides[0].under(Step::both), group);
  if (!leaders.empty() || (sides.size() == 2 && sides[0].has_own_form())) {
    add_rest(spec, sides, leaders);
  } else {
    add_structure(spec, sides);
  }
  structure.sorts_queries &= band.queries > kMostUnsortedQueries;

  const TableGrid sequences{band.lengths ? scores.batch : 1, 1};
  spec.structure_grid = widen(sequences, structure.rules, structure.count, scores);
  spec.grid = widen(spec.structure_grid, spec.rest.rules, spec.rest.rule_count, scores);
  spec.grid = widen(spec.grid, spec.leaders, spec.form == Form::spans ? 0 : 1, scores);
  spec.may_scatter = band.queries > kCell &&
                     std::any_of(structure.rules, structure.rules + structure.count,
                                 [](const Rule& rule) { return rule.kind == Kind::intervals; });
  spec.whole_cells = has_whole_cells(spec);
  return spec;
}

}  // namespace attention_grid
