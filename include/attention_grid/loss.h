// The softmax of a language model's head: the cross entropy with its gradient, and log_softmax.
// Bad arguments throw std::invalid_argument, before anything is written.
#pragma once

#include <cstdint>
#include <optional>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// The loss of row i is -log(softmax(logits[i])[targets[i]]). A row whose target is `ignore_index`
/// has a loss and a gradient of 0, whatever its logits hold.
///
/// Any other target outside [0, V) is an error on the CPU. On CUDA, where the host cannot see it,
/// that row's loss and gradient are NaN.
struct CrossEntropy {
  View logits;   ///< [N, V], with 1 <= V <= 2^30. A class is ruled out by -inf.
  View targets;  ///< i32 or i64 [N].
  View weights;  ///< Optional [N], [1] or [], in the accumulator dtype: the gradient of each loss.
  std::int64_t ignore_index = -100;

  /// With weights w, a smoothing e and the target t, a row's loss is
  /// -(1 - e) w[t] log p[t] - e / V sum(w log p), as in PyTorch.
  View class_weight{};         ///< Optional [V] in the accumulator dtype.
  double label_smoothing = 0;  ///< From 0 to 1.
  /// First turns each logit x, -inf too, into softcap * tanh(x / softcap).
  std::optional<double> softcap{};
};

/// Each may be left out.
struct CrossEntropyResults {
  View losses;       ///< [N] in the accumulator dtype, without the weights.
  View gradient;     ///< That of sum(weights * losses). Like the logits, and may be the same view.
  View predictions;  ///< i32 or i64 [N]: the first of the largest logits, in ignored rows too.
};

/// There is no backward function: the gradient comes from the same pass, or from a second call.
void cross_entropy(const CrossEntropy& inputs, const CrossEntropyResults& results,
                   const Context& context = {});

/// `logits` and `out` are [N, V] of one dtype, and may be the same view.
void log_softmax(const View& logits, const View& out, const Context& context = {});

/// `grad_logits` may be the same view as either of the others.
void log_softmax_backward(const View& out, const View& grad_out, const View& grad_logits,
                          const Context& context = {});

}  // namespace attention_grid
