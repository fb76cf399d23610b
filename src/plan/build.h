// Builds the plan that a PlanSpec describes, on the device of the call, with no read-back.
#pragma once

#include <stdexcept>

#include "core/chunk.h"
#include "core/scratch.h"
#include "plan/cells.h"
#include "plan/choices.h"
#include "plan/groups.h"
#include "plan/regroup.h"
#include "plan/spans.h"
#include "plan/strips.h"

namespace attention_grid {

/// How many neighbouring query slots one call of a body takes.
template <class Policy>
inline constexpr int32_t kQueryRun = Policy::kOnHost ? kCell : 1;

/// The host numbers the bitmaps that it needs; a device reserves one for every cell.
template <class Policy>
int64_t count_bitmaps(int32_t* cells, int64_t count) {
  int64_t bitmaps = count;
  if constexpr (Policy::kOnHost) {
    bitmaps = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (cells[i] >= 0) cells[i] = static_cast<int32_t>(bitmaps++);
    }
  }
  if (bitmaps > INT32_MAX)
    throw std::length_error("attention: the mask needs over 1 TB of bitmaps");
  return bitmaps;
}

template <class Policy>
void add_cells(const PlanSpec& spec, RowSpans* spans, Plan& plan, Call& call) {
  constexpr int32_t kRun = kQueryRun<Policy>;
  const int32_t query_cells = ceil_div(plan.queries, kCell);
  const int32_t key_cells = ceil_div(plan.keys, kCell);
  const int64_t tables = spec.grid.count();
  const int64_t cell_rows = tables * query_cells;
  CellTables shared{plan,
                    spec.grid,
                    query_cells,
                    key_cells,
                    spans,
                    call.allocate<Strip>(tables * (query_cells + key_cells)),
                    call.allocate<int32_t>(cell_rows * key_cells),
                    nullptr};
  Policy policy(call);
  policy.for_each(tables, query_cells + key_cells, 4000, SummariseStrips{shared});
  policy.for_each(cell_rows, key_cells, 200, ClassifyCells{shared, spec.rest});

  const int64_t bitmaps =
      spec.whole_cells ? 0 : count_bitmaps<Policy>(shared.cells, cell_rows * key_cells);
  if (bitmaps > 0) {
    shared.bitmaps = call.allocate<uint64_t>(bitmaps * kCell);
    // A CPU thread follows eight rows of a mask at once, which its prefetcher can keep up with.
    constexpr int32_t kRows = Policy::kOnHost ? 8 : 1;
    policy.for_each(cell_rows * (kCell / kRows), key_cells, 200 * kRows,
                    WriteBitmaps{shared, spec.rest, kRows});
  }
  policy.for_each(tables, ceil_div(plan.queries, kRun), 400 * kRun, TightenSpans{shared, kRun});
  if (bitmaps > 0) policy.for_each(cell_rows, key_cells, 2000, SettleCells{shared});

  plan.cells = spec.grid.table<const int32_t>(shared.cells, int64_t{query_cells} * key_cells);
  plan.bitmaps = shared.bitmaps;
}

template <class Policy>
Plan build_plan(PlanSpec spec, Call& call) {
  constexpr int32_t kRun = kQueryRun<Policy>;
  arrange_choices<Policy>(spec, call);
  if (spec.form == PlanSpec::Form::strips) return build_strips<Policy>(spec, call);
  Plan plan = spec.band;
  join_groups<Policy>(spec.structure, spec.structure_grid, plan, call);
  const KeyOrder order = sort_tokens<Policy>(spec.structure, spec.structure_grid, plan, call);

  auto* spans = call.allocate<RowSpans>(spec.grid.count() * plan.queries);
  Policy(call).for_each(spec.grid.count(), ceil_div(plan.queries, kRun), 400 * kRun,
                        WriteSpans{plan, spec.structure, order, spec.grid, spans, kRun});
  if (spec.may_scatter) spans = regroup_queries<Policy>(spec, spans, plan, call);
  if (spec.rest.rule_count > 0) add_cells<Policy>(spec, spans, plan, call);
  plan.spans = spec.grid.table<const RowSpans>(spans, plan.queries);
  plan.has_fixed_spans = spec.structure.has_fixed_spans();
  return plan;
}

}  // namespace attention_grid
