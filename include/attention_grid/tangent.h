// Forward-mode and second derivatives, on the CPU, in memory linear in the length.
//
// A *direction* holds a tangent for each differentiable input, with the shape of that input. A view
// that is left out stands for zeros. For each op f there are two functions:
//
//   f_tangent           the derivative of the results along one direction, or their mixed second
//                       derivative along two;
//   f_backward_tangent  the derivative along one direction of the gradients that f_backward
//                       writes, with the gradient of the results held fixed: a product of the
//                       Hessian and a vector.
#pragma once

#include <span>

#include "attention_grid/attention.h"
#include "attention_grid/merge.h"

namespace attention_grid {

struct AttentionDirection {
  View q;
  View k;
  View v;
  View bias;           ///< In q's dtype or the accumulator's.
  View relative_bias;  ///< In the accumulator dtype, as is the next.
  View sinks;
};

/// `outputs` holds the `out` and `stats` that attention() wrote. The `lse` of `tangents` may be
/// left out.
void attention_tangent(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                       std::span<const AttentionDirection> along, const AttentionPart& tangents,
                       const Context& context = {});

void attention_backward_tangent(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                                const AttentionDirection& along,
                                const AttentionGradients& gradients, const Context& context = {});

/// The directions have no `v`, here and in the next.
void attention_weights_tangent(const AttentionInputs& inputs, const View& weights,
                               std::span<const AttentionDirection> along, const View& tangent,
                               const Context& context = {});

void attention_weights_backward_tangent(const AttentionInputs& inputs, const View& weights,
                                        const AttentionDirection& along,
                                        const AttentionGradients& gradients,
                                        const Context& context = {});

/// `along` has an entry for each part, and then as many for a second direction, if there is one.
void merge_attention_tangent(std::span<const AttentionPart> parts,
                             std::span<const AttentionPart> along, const AttentionPart& tangents,
                             const Context& context = {});

void merge_attention_backward_tangent(std::span<const AttentionPart> parts,
                                      std::span<const AttentionPart> along,
                                      const AttentionPart& merged_gradient,
                                      std::span<const AttentionPart> part_gradients,
                                      const Context& context = {});

}  // namespace attention_grid
