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

/// The factor of q·k, which must be finite in the accumulator of `dtype`.
double checked_scale(std::optional<double> scale, int32_t head_dim, DType dtype,
                     const Checker& check);

/// Those of another op's inputs that plain attention has too.
AttentionInputs plain_inputs(const auto& inputs) {
  AttentionInputs plain;
  plain.q = inputs.q;
  plain.k = inputs.k;
  plain.v = inputs.v;
  plain.scale = inputs.scale;
  return plain;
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

/// Checks attention's weights [B, H, Nq, Nk] or their gradient, as a result of the forward pass.
Strided validate_weights(const char* name, const View& view, const Problem& problem,
                         const Checker& check);

/// Those of the weights, and of q, k, the biases and the sinks.
Gradients validate_weight_gradients(const AttentionInputs& inputs,
                                    const AttentionGradients& gradients, const Problem& problem,
                                    const Checker& check);

/// Those of the outputs, and of q, k, v, the biases and the sinks.
Gradients validate_gradients(const AttentionInputs& inputs, const AttentionGradients& gradients,
                             const Problem& problem, const Checker& check, bool wide = false);

}  // namespace attention_grid
