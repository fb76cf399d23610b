// Softmax attention and its gradient. Bad arguments throw std::invalid_argument.
#pragma once

#include <cstdint>
#include <optional>

#include "attention_grid/context.h"
#include "attention_grid/pattern.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// How exact the products of f32 inputs must be. `high` allows the error of TF32 in a call that
/// writes no `stats`, and on x86 takes the integer products that 16-bit inputs get.
enum class Precision : std::uint8_t { highest, high };

/// Query i sits at position i + Nk - Nq. Its logit for key j is softcap * tanh(scale * q.k /
/// softcap), plus the biases, minus slope * |position - j|. A key is visible when `pattern`,
/// `causal`, `mask` and `kv_lengths` all allow it and its bias is not -inf.
///
/// If no `stats` are written, k and v may be the i8 rows of quantize_kv(), with a last stride of 1.
///
/// "Accumulator" below is accumulator_dtype(q.dtype).
struct AttentionInputs {
  View q;  ///< [B, H, Nq, D]; f32, f64, bf16 or f16.
  View k;  ///< [B, Hkv, Nk, D]; head h reads KV head h / (H / Hkv).
  View v;  ///< [B, Hkv, Nk, Dv].

  Pattern pattern;
  bool causal = false;
  bool top_left = false;  ///< Puts query i at position i, as PyTorch's `is_causal` does.
  View mask;              ///< Boolean, broadcast to [B, H, Nq, Nk]; true is visible.
  View kv_lengths;        ///< [B], i32 or i64: replaces Nk for each sequence.

  std::optional<double> scale;  ///< 1 / sqrt(D) by default.
  std::optional<double> softcap;
  View bias;           ///< q's dtype or the accumulator's, broadcast to [B, H, Nq, Nk].
  View relative_bias;  ///< Accumulator [H, 2R + 1]: adds entry R + clamp(j - position, -R, R).
  View alibi_slopes;   ///< Accumulator [H] or [B, H].
  View sinks;          ///< Accumulator [H]: one more logit in each row's denominator.

  double dropout = 0;
  View seed;  ///< One i64 on q's device, needed when dropout > 0.

  Precision precision = Precision::highest;
};

struct AttentionOutputs {
  View out;    ///< [B, H, Nq, Dv] in q's dtype.
  View lse;    ///< Optional accumulator [B, H, Nq]: the natural log of each row's denominator.
  View stats;  ///< Optional accumulator [B, H, Nq, 2]: opaque, needed by attention_backward.
};

/// Each result that is given is overwritten and has the shape of its input.
struct AttentionGradients {
  View out;  ///< Input: the gradient of `out`.
  View lse;  ///< Optional input: the gradient of `lse`.

  View q;
  View k;
  View v;
  View bias;           ///< Optional; in the accumulator dtype, as are the next two.
  View relative_bias;  ///< Optional.
  View sinks;          ///< Optional.
};

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const Context& context = {});

/// `outputs` holds the `out` and `stats` that attention() wrote for the same inputs.
void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                        const AttentionGradients& gradients, const Context& context = {});

/// Writes the probabilities before dropout to `weights`, an accumulator [B, H, Nq, Nk]. It ignores
/// `v`, `dropout` and `seed`.
void attention_weights(const AttentionInputs& inputs, const View& weights,
                       const Context& context = {});

/// `gradients.out` is the gradient of `weights`, and `gradients.lse` and `gradients.v` are left
/// out.
void attention_weights_backward(const AttentionInputs& inputs, const View& weights,
                                const AttentionGradients& gradients, const Context& context = {});

}  // namespace attention_grid
