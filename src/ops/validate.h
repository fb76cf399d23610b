// Checks the arguments of attention and of its gradient. Nothing here writes to a tensor.
#pragma once

#include "attention_grid/attention.h"
#include "core/check.h"
#include "problem/attention/problem.h"

namespace attention_grid {

inline Extents score_extents(const Problem& problem) {
  return {problem.batch, problem.heads, problem.plan.queries, problem.plan.keys};
}

/// The dtype in which a cached call must bring k and v, be they whole, in pages or to be appended.
inline DType cached_dtype(const AttentionInputs& inputs) {
  return inputs.k.dtype == DType::i8 ? DType::i8 : inputs.q.dtype;
}

/// A valid problem that no back end takes.
inline bool has_no_queries(const Problem& problem) {
  return problem.batch == 0 || problem.heads == 0 || problem.plan.queries == 0;
}

/// All that the logits depend on: everything but v, the outputs, dropout and visibility. Of the
/// plan, only `queries`, `keys` and `top_left` are set.
Problem validate_logits(const AttentionInputs& inputs, const Checker& check);

/// The same with v, the outputs and dropout. `wide` results are in the accumulator dtype.
Problem validate(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                 const Checker& check, bool wide = false);

/// The same for a forward pass whose k and v may be int8 rows.
Problem validate_cached(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                        const Checker& check);

/// Those of q, k, the biases and the sinks.
Gradients validate_logit_gradients(const AttentionInputs& inputs,
                                   const AttentionGradients& gradients, const Problem& problem,
                                   const Checker& check, bool wide = false);

/// The same with those of v and of the outputs.
Gradients validate_gradients(const AttentionInputs& inputs, const AttentionGradients& gradients,
                             const Problem& problem, const Checker& check, bool wide = false);

}  // namespace attention_grid
