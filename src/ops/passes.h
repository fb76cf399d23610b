// Runs a back end once for each branch of the pattern, under one softmax.
#pragma once

#include "ops/planner.h"
#include "problem/attention/problem.h"

namespace attention_grid {

AttentionKernels engine_for(const Problem& problem, Call& call);

/// `problem` has at least one query. Its plan is replaced, here and in the next.
void run_passes(Problem& problem, const Planner& planner, Call& call);

/// `backward`, if given, takes the place of the back end's.
void run_passes_backward(Problem& problem, const Gradients& gradients, const Planner& planner,
                         Call& call, AttentionKernels::Backward backward = nullptr);

/// Folds the passes into the `out` and `stats` that `problem` holds. `out` is an accumulator.
/// With `first`, here and in the next, the results hold nothing yet.
void accumulate_passes(Problem& problem, bool first, const Planner& planner, Call& call);

/// Adds to `gradients`, which are accumulators.
void accumulate_passes_backward(Problem& problem, const Gradients& gradients, bool first,
                                const Planner& planner, Call& call);

/// Zeroes what is summed over queries, for a problem that has none.
void zero_gradients(const Problem& problem, const Gradients& gradients, Call& call);

}  // namespace attention_grid
