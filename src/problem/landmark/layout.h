// Finds the blocks and the span of each query, on the device of the call.
#pragma once

#include "plan/order.h"
#include "problem/landmark/problem.h"

namespace attention_grid::landmark {

struct UnmaskedFirst {
  Strided key_mask;

  AG_INLINE SortKey operator()(int64_t b, int32_t row) const {
    return {key_mask.flag(b, 0, 0, row) ? 0 : kHiddenTier};
  }
};

struct LandmarksFirst {
  Plan plan;
  Strided is_mem;

  AG_INLINE SortKey operator()(int64_t b, int32_t slot) const {
    const bool marked =
        slot < plan.key_count(b, 0) && is_mem.flag(b, 0, 0, plan.key_row(b, 0, slot));
    return {marked ? 0 : kHiddenTier};
  }
};

struct WriteSpanEnds {
  LandmarkProblem problem;
  Strided is_mem;
  RowSpans* spans;

  AG_INLINE void operator()(int64_t b, int64_t query) const {
    const Plan& plan = problem.plan;
    const int32_t position = plan.position(b, static_cast<int32_t>(query));
    int32_t end = greater(position + 1, 0);
    if (plan.key_rows) {
      const int32_t* rows = plan.key_rows.at(b, 0);
      end = first_where({0, plan.key_count(b, 0)},
                        [=](int32_t slot) { return rows[slot] > position; });
    }
    if (end > 0 && plan.key_row(b, 0, end - 1) == position &&
        (is_mem ? is_mem.flag(b, 0, 0, position) : end % problem.period == 0)) {
      --end;
    }
    spans[b * plan.queries + query] = {{0, end}, {}};
  }
};

template <class Policy>
void lay_out_blocks(const LandmarkMarks& marks, LandmarkProblem& problem, Call& call) {
  Plan& plan = problem.plan;
  const int64_t tables = (marks.is_mem.batch | marks.key_mask.batch) == 0 ? 1 : problem.batch;
  const int64_t step = tables == 1 ? 0 : 1;
  const int64_t summary_step = step * int64_t{sizeof(SortSummary) / sizeof(int32_t)};
  Policy policy(call);
  if (marks.key_mask) {
    const Sorted keys = allocate_sorted(tables, plan.keys, false, call);
    policy.sort(tables, plan.keys, UnmaskedFirst{marks.key_mask}, keys);
    plan.key_rows = {keys.columns, step * plan.keys};
    plan.key_counts = {&keys.summaries->first_tier_end, summary_step};
    plan.keys_in_order = {&keys.summaries->in_order, summary_step};
  }
  problem.period = marks.period;
  if (marks.is_mem) {
    const Sorted slots = allocate_sorted(tables, plan.keys, false, call);
    policy.sort(tables, plan.keys, LandmarksFirst{plan, marks.is_mem}, slots);
    problem.landmark_slots = {slots.columns, step * plan.keys};
    problem.landmark_counts = {&slots.summaries->first_tier_end, summary_step};
  }
  auto* spans = call.allocate<RowSpans>(tables * plan.queries);
  policy.for_each(tables, plan.queries, 200, WriteSpanEnds{problem, marks.is_mem, spans});
  plan.spans = {spans, step * plan.queries};
}

}  // namespace attention_grid::landmark
