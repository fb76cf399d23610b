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

/// The first slot of each query of a chunk. With lists of keys it has no other.
AG_INLINE Span lead_slots(const Plan& plan, int64_t chunk) {
  const int32_t row = static_cast<int32_t>(chunk) * plan.selection.chunk;
  const int32_t slot = row * (plan.selection.choices + 1);
  return {slot, slot + lesser(plan.selection.chunk, plan.queries - row)};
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

/// The same for the slots of a chunk that follow its leads, block by block.
AG_INLINE void for_each_block_job(const Plan& plan, const HeadGroup& head_group, int64_t chunk,
                                  int panels, const auto& body) {
  const Span leads = lead_slots(plan, chunk);
  const int32_t end = leads.end + (leads.end - leads.begin) * plan.selection.choices;
  const RowSpans* spans = plan.spans.at(head_group.b, head_group.head);
  const int32_t size = plan.selection.block_size;
  for (int32_t slot = leads.end; slot < end && !spans[slot].near.empty();) {
    const int32_t first = slot;
    const int32_t limit = (spans[slot].near.begin / size + 1) * size;
    while (slot < end && !spans[slot].near.empty() && spans[slot].near.begin < limit) ++slot;
    for_each_job(plan, head_group, {first, slot}, panels, body);
  }
}

}  // namespace attention_grid::cpu::AG_TARGET
