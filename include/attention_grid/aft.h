// The Attention Free Transformer (Zhai et al., arXiv 2105.14103). For each channel,
//   out[t] = sigmoid(q[t]) * sum over the visible j of softmax_j(k[j] + w(t, j)) * v[j].
#pragma once

#include <cstdint>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// At most one of `bias`, `band` and `kernel` gives w, in accumulator_dtype(q.dtype). It is 0 for
/// the pairs that they do not cover, and -inf hides a key.
struct AftInputs {
  View q;  ///< [B, T, C].
  View k;  ///< [B, T, C], or [B, T, H] with a kernel, where H divides C.
  View v;  ///< [B, T, C].

  View bias;  ///< [T, T] or [B, T, T].

  /// [T or 1, 2s - 1] or [B, T or 1, 2s - 1], with band[t, m] = w(t, t + m - (s - 1)).
  View band;

  /// [H, X], or [H, Y, X] for images: each head's w by the offset j - t. The sizes are odd and the
  /// middle tap is j = t. A causal kernel is [H, X] of any size, and its last tap is j = t.
  View kernel;

  View key_mask;  ///< [B, T], bool. True is visible.
  bool causal = false;
  std::int64_t image_width = 0;  ///< With a kernel [H, Y, X]: the tokens are lines of this many.
};

struct AftOutputs {
  View out;  ///< [B, T, C].

  /// What aft_backward needs, or left out: [B, 2, T, C] in accumulator_dtype(q.dtype). With no w
  /// and no causal rule all queries see the same, and it is [B, 2, 1, C].
  View stats;
};

/// Each has the shape and dtype of what it is the gradient of.
struct AftGradients {
  View out;  ///< Is read; the others are overwritten.
  View q;
  View k;
  View v;
  View weights;  ///< Of the bias, the band or the kernel. May be left out.
};

void aft(const AftInputs& inputs, const AftOutputs& outputs, const Context& context = {});

void aft_backward(const AftInputs& inputs, const AftOutputs& outputs, const AftGradients& gradients,
                  const Context& context = {});

/// Causal AFT for T more tokens, with no w (s = 1) or with the band's rows for these tokens.
///
/// A state is [B, 2s + 3, C] in accumulator_dtype(q.dtype), whatever the number of earlier tokens.
/// `state` is left out at the start of a sequence, and does not overlap `next_state`. Padding after
/// a sequence's last token takes no place in it, so prompts of unequal lengths can be continued.
void aft_decode(const AftInputs& inputs, const View& state, const View& out, const View& next_state,
                const Context& context = {});

}  // namespace attention_grid
