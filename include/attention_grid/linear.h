// Linear attention, and the short convolution that its layers apply first.
#pragma once

#include <optional>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// Each head of each sequence has a state S [D, Dv], and for each token t in turn
///   S = diag(exp(decay[t])) S
///   S = S + k[t] v[t]^T                          without beta
///   S = S + k[t] beta[t] (v[t] - S^T k[t])^T     with beta: the delta rule
///   out[t] = scale S^T q[t].
/// `decay`, `beta` and the states are in accumulator_dtype(q.dtype). All but q, k and v may be left
/// out.
struct LinearInputs {
  View q;      ///< [B, Hqk, N, D]. Head h reads q and k of head h / (H / Hqk).
  View k;      ///< [B, Hqk, N, D].
  View v;      ///< [B, H, N, Dv].
  View decay;  ///< [B, H, N] or [B, H, N, D]: a logarithm, which may be -inf.
  View beta;   ///< [B, H, N].
  View state;  ///< [sequences, H, D, Dv]: S before the first token, which is otherwise 0.

  View key_mask;  ///< [B, N], bool. A token that is false leaves S as it is, and gives 0.

  /// [S + 1], i32 or i64, never falling. It cuts each row into S sequences, which makes B S in all.
  /// A token outside them gives 0.
  View offsets;

  std::optional<double> scale;  ///< 1 / sqrt(D) by default.
  bool normalize_qk = false;    ///< First divides q and k by sqrt(sum of their squares + 1e-6).
};

/// The results of either op, or their gradients.
struct RecurrentOutputs {
  View out;
  View state;  ///< After the last token. May be left out.
};

/// Each has the shape and dtype of its input. The last three may be left out.
struct LinearGradients {
  View q;
  View k;
  View v;
  View decay;
  View beta;
  View state;
};

void linear_attention(const LinearInputs& inputs, const RecurrentOutputs& outputs,
                      const Context& context = {});

/// It computes the states again, and so needs nothing from the forward pass.
void linear_attention_backward(const LinearInputs& inputs, const RecurrentOutputs& upstream,
                               const LinearGradients& gradients, const Context& context = {});

/// out[t, c] = bias[c] + sum over i of weight[c, i] x[t - (W - 1) + i, c].
/// `weight` and `bias` are in accumulator_dtype(x.dtype). All but x and weight may be left out.
struct ConvolutionInputs {
  View x;         ///< [B, N, C].
  View weight;    ///< [C, W], with W from 1 to 16.
  View bias;      ///< [C].
  View state;     ///< [sequences, W - 1, C]: the tokens before x, which are otherwise 0.
  View key_mask;  ///< [B, N], bool. A token that is false is passed over, and gives 0.
  View offsets;   ///< As for linear_attention.
  bool silu = false;
};

/// Each has the shape and dtype of its input. The last two may be left out.
struct ConvolutionGradients {
  View x;
  View weight;
  View bias;
  View state;
};

void causal_conv1d(const ConvolutionInputs& inputs, const RecurrentOutputs& outputs,
                   const Context& context = {});

void causal_conv1d_backward(const ConvolutionInputs& inputs, const RecurrentOutputs& upstream,
                            const ConvolutionGradients& gradients, const Context& context = {});

}  // namespace attention_grid
