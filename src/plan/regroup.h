// Puts queries whose spans lie at scattered places next to those that see the same keys.
//
// A tile of queries pays for the hull of their spans. Every rule but `intervals` keeps that hull
// tight, since its range moves with the position.
#pragma once

#include <algorithm>

#include "plan/order.h"

namespace attention_grid {

/// The spans as they were first written.
struct UnsortedSpans {
  Plan plan;  ///< With its index maps.
  TableGrid grid;
  const RowSpans* spans;
  bool with_fixed;  ///< Whether the `fixed` spans move with the query too.

  AG_INLINE Span moving(int64_t table, int32_t slot) const {
    const RowSpans own = spans[table * plan.queries + slot];
    return with_fixed ? hull(own.near, own.fixed) : own.near;
  }
};

/// For each kCell queries, the pairs in their hull beyond what any order would cost. It is negative
/// for spans that are neighbours.
struct MeasureWaste : UnsortedSpans {
  static constexpr int32_t kFreeKeys = 4 * kCell;

  int64_t* waste;

  AG_INLINE void operator()(int64_t table, int64_t cell) const {
    const Span slots = piece_of(cell, kCell, plan.queries);
    Span reach;
    int64_t visible = 0;
    for (int32_t slot = slots.begin; slot < slots.end; ++slot) {
      const Span own = moving(table, slot);
      reach = hull(reach, own);
      visible += own.end - own.begin;
    }
    waste[table * ceil_div(plan.queries, kCell) + cell] =
        int64_t{slots.end - slots.begin} * (reach.end - reach.begin - kFreeKeys) - 2 * visible;
  }
};

struct SumWaste {
  const int64_t* waste;
  int32_t cells;
  int32_t* scattered;

  AG_INLINE void operator()(int64_t /*row*/, int64_t table) const {
    int64_t sum = 0;
    for (int32_t cell = 0; cell < cells; ++cell) sum += waste[table * cells + cell];
    scattered[table] = sum > 0 ? 1 : 0;
  }
};

/// By length within a factor of 2, so that no short span pays for a long one, and then by place.
struct SpanOrder : UnsortedSpans {
  static constexpr int32_t kGrain = 16;

  const int32_t* scattered;

  AG_INLINE SortKey operator()(int64_t table, int32_t slot) const {
    if (scattered[table] == 0) return {kOrdinaryTier};
    const Span own = moving(table, slot);
    if (own.empty()) return {kHiddenTier};
    const int64_t size_class = highest_bit((own.end - own.begin) / kCell | 1);
    return {kOrdinaryTier, size_class * ceil_div(plan.keys, kGrain) + own.begin / kGrain};
  }
};

/// Turns the sort's columns, which are the old slots, into the new map of rows.
struct MoveSpans : UnsortedSpans {
  Sorted sorted;
  RowSpans* moved;

  AG_INLINE void operator()(int64_t table, int64_t slot) const {
    const int64_t b = grid.b(table);
    const int64_t h = grid.h(table);
    int32_t& entry = sorted.columns[table * plan.queries + slot];
    moved[table * plan.queries + slot] = spans[table * plan.queries + entry];
    entry = plan.query_row(b, h, entry);
    if (slot == 0 && plan.query_rows)
      sorted.summaries[table].in_order &= *plan.queries_in_order.at(b, h);
  }
};

/// Reorders the queries of each table that gains by it, and returns their spans in the new order.
template <class Policy>
RowSpans* regroup_queries(const PlanSpec& spec, RowSpans* spans, Plan& plan, Call& call) {
  const UnsortedSpans unsorted{plan, spec.grid, spans, spec.structure.subtracts};
  const int64_t tables = spec.grid.count();
  const int32_t cells = ceil_div(plan.queries, kCell);
  auto* waste = call.allocate<int64_t>(tables * cells);
  auto* scattered = call.allocate<int32_t>(tables);
  Policy policy(call);
  policy.for_each(tables, cells, 4000, MeasureWaste{unsorted, waste});
  policy.for_each(1, tables, 50.0 * cells, SumWaste{waste, cells, scattered});
  if (Policy::kOnHost && std::count(scattered, scattered + tables, 1) == 0) return spans;

  const Sorted sorted = allocate_sorted(tables, plan.queries, true, call);
  auto* moved = call.allocate<RowSpans>(tables * plan.queries);
  policy.sort(tables, plan.queries, SpanOrder{unsorted, scattered}, sorted);
  policy.for_each(tables, plan.queries, 200, MoveSpans{unsorted, sorted, moved});
  plan.query_rows = spec.grid.table<const int32_t>(sorted.columns, plan.queries);
  plan.queries_in_order =
      spec.grid.table<const int32_t>(&sorted.summaries->in_order, kSummaryStride);
  return moved;
}

}  // namespace attention_grid
