// The passes of linear cost around the landmark kernels.
#pragma once

#include "core/call.h"
#include "core/policy.h"
#include "problem/landmark/problem.h"

namespace attention_grid::landmark {

/// With top_k, each query becomes top_k + 1 *entries*: one for each chosen block, then one for its
/// own. An entry is an ordinary attention query whose span is that block.
struct Entries {
  LandmarkProblem problem;
  Choices choices;
  Strided q;        ///< [B, H, entries, D].
  Sorted by_block;  ///< For each head; absent when the entries stay in their order.
  RowSpans* spans;  ///< [B, H, entries], in that order.

  AG_INLINE int32_t per_query() const { return choices.top_k + 1; }
  AG_INLINE int32_t per_head() const { return problem.plan.queries * per_query(); }
};

struct LayoutKernels {
  /// Completes the plan, and finds the landmarks.
  void (*lay_out)(const LandmarkMarks& marks, LandmarkProblem& problem, Call&);

  /// Writes `q`, `by_block` and `spans`.
  void (*list_entries)(const Entries& entries, Call&);

  /// Writes the gradient of q, from that of the entries and that of the choices' logits, and the
  /// rows of the gradient of k that belong to landmarks.
  void (*gather_gradients)(const Entries& entries, const Strided& of_entries, const void* of_logits,
                           const Gradients& gradients, Call&);
};

}  // namespace attention_grid::landmark
