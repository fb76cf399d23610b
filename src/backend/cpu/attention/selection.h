// How the kernels walk a plan that has a Selection.
//
// A *job* is one run of panels: the heads of a single query with its list of keys, or queries that
// have selected the same block.
#pragma once

#include "backend/cpu/attention/panel.h"

namespace attention_grid::cpu::AG_TARGET {

AG_INLINE int32_t chunk_count(const Plan& plan) {
  return ceil_div(plan.queries, plan.selection.chunk);
}

/// The panels of the largest job, for kernels that take `most` members.
AG_INLINE int job_panels(const Problem& problem, int most) {
  const bool of_heads = problem.plan.selection.choices == 0;
  return ceil_div(of_heads ? lesser(HeadGroups(problem).fold, most) : most, kPanel);
}

AG_INLINE Span chunk_rows(const Plan& plan, int64_t chunk) {
  const int32_t row = static_cast<int32_t>(chunk) * plan.selection.chunk;
  return {row, row + lesser(plan.selection.chunk, plan.queries - row)};
}

/// The first slot of each query of a chunk. With lists of keys it has no other.
AG_INLINE Span lead_slots(const Plan& plan, int64_t chunk) {
  const Span rows = chunk_rows(plan, chunk);
  const int32_t slot = rows.begin * (plan.selection.choices + 1);
  return {slot, slot + rows.end - rows.begin};
}

/// The slots that follow the leads, with the spare ones.
AG_INLINE Span block_slots(const Plan& plan, int64_t chunk) {
  const Span leads = lead_slots(plan, chunk);
  return {leads.end, leads.end + (leads.end - leads.begin) * plan.selection.choices};
}

/// One of `count` equal parts.
struct Share {
  int64_t index = 0;
  int64_t count = 1;

  AG_INLINE Span of(Span whole) const {
    const int64_t length = whole.end - whole.begin;
    return {whole.begin + static_cast<int32_t>(length * index / count),
            whole.begin + static_cast<int32_t>(length * (index + 1) / count)};
  }
};

/// How many of the last tasks, which cost `cost` with the others, all workers should share. A
/// shared task takes about a fifth more work, in several parallel loops that must each pay.
AG_INLINE int64_t shared_tasks(const Call& call, int64_t tasks, int workers, double cost) {
  constexpr double kLoops = 4;
  const int64_t last = tasks % workers;
  const double share = static_cast<double>(last) / static_cast<double>(tasks);
  const int64_t useful = call.workers_for(workers, cost * share / kLoops);
  return 6 * last < 5 * useful ? last : 0;
}

/// Workers that share chunks take so many at a time that each has a few blocks.
inline constexpr int64_t kBlockTasksPerWorker = 4;

AG_INLINE int64_t chunks_in_wave(const Plan& plan, int workers) {
  return ceil_div<int64_t>(kBlockTasksPerWorker * workers,
                           ceil_div(plan.keys, plan.selection.block_size));
}

/// Calls `body(head_group, first_member)` for jobs of up to `panels` panels that cover `slots`.
AG_INLINE void for_each_job(const Plan& plan, HeadGroup head_group, Span slots, int panels,
                            const auto& body) {
  const int32_t step = plan.selection.choices == 0 ? 1 : slots.end - slots.begin;
  for (int32_t slot = slots.begin; slot < slots.end; slot += step) {
    head_group.slots_end = slot + step;
    const int64_t end = int64_t{head_group.slots_end} * head_group.fold;
    for (int64_t member = int64_t{slot} * head_group.fold; member < end;
         member += int64_t{panels} * kPanel) {
      body(head_group, member);
    }
  }
}

/// Calls `body(slots)` for each block whose first slot lies in a share of a chunk's block_slots().
AG_INLINE void for_each_block(const Plan& plan, const HeadGroup& head_group, int64_t chunk,
                              Share share, const auto& body) {
  const Span all = block_slots(plan, chunk);
  const Span firsts = share.of(all);
  const RowSpans* spans = plan.spans.at(head_group.b, head_group.head);
  const int32_t size = plan.selection.block_size;
  for (int32_t slot = greater(firsts.begin - 1, all.begin);
       slot < firsts.end && !spans[slot].near.empty();) {
    const int32_t first = slot;
    const int32_t limit = (spans[slot].near.begin / size + 1) * size;
    while (slot < all.end && !spans[slot].near.empty() && spans[slot].near.begin < limit) ++slot;
    if (first >= firsts.begin) body(Span{first, slot});
  }
}

/// Calls `body(slots)` for runs that name no query twice, and that hold in order the slots which
/// some `rows` of a chunk have for their blocks.
AG_INLINE void for_each_run_of(const Plan& plan, const HeadGroup& head_group, int64_t chunk,
                               Span rows, const auto& body) {
  const Span all = block_slots(plan, chunk);
  const RowSpans* spans = plan.spans.at(head_group.b, head_group.head);
  const int32_t* row = plan.query_rows.at(head_group.b, head_group.head);
  const auto belongs = [=](int32_t slot) {
    return rows.holds(row[slot]) && !spans[slot].near.empty();
  };
  for (int32_t slot = all.begin; slot < all.end;) {
    const int32_t first = slot++;
    if (!belongs(first)) continue;
    while (slot < all.end && row[slot] > row[slot - 1] && belongs(slot)) ++slot;
    body(Span{first, slot});
  }
}

}  // namespace attention_grid::cpu::AG_TARGET
