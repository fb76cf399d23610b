// Landmark attention (Mohtashami and Jaggi, arXiv 2305.16300) and its gradient. Bad arguments
// throw std::invalid_argument.
#pragma once

#include <cstdint>
#include <optional>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// A landmark closes a block of keys. Query i sits at position i + Nk - Nq, and takes one softmax
/// over the ordinary keys of its own block up to there and the landmarks of earlier, non-empty
/// blocks. A key of an earlier block gets the weight of its landmark times its softmax within that
/// block. The values of landmarks have no effect.
struct LandmarkInputs {
  View q;  ///< [B, H, Nq, D]; f32, f64, bf16 or f16.
  View k;  ///< [B, Hkv, Nk, D]; head h reads KV head h / (H / Hkv).
  View v;  ///< [B, Hkv, Nk, Dv].

  View is_mem;    ///< Optional boolean [Nk] or [B, Nk]: true for landmarks.
  View key_mask;  ///< Optional boolean [Nk] or [B, Nk]: keys where it is false count as removed.

  std::int64_t block_size =
      64;                       ///< Without `is_mem`, the last of every so many keys is a landmark.
  std::optional<double> scale;  ///< 1 / sqrt(D) by default.

  /// Each query and head keeps only this many earlier blocks: those whose landmarks have the
  /// highest logits, the earlier of two that tie. The others are not read.
  std::optional<std::int64_t> top_k;
};

struct LandmarkOutputs {
  View out;    ///< [B, H, Nq, Dv] in q's dtype.
  View stats;  ///< Optional [B, H, Nq, 2] in accumulator_dtype(q.dtype): needed for the gradient.
};

struct LandmarkGradients {
  View out;  ///< Input: the gradient of `out`. The others are overwritten.
  View q;
  View k;
  View v;
};

void landmark_attention(const LandmarkInputs& inputs, const LandmarkOutputs& outputs,
                        const Context& context = {});

/// `outputs` holds what landmark_attention() wrote for the same inputs.
void landmark_attention_backward(const LandmarkInputs& inputs, const LandmarkOutputs& outputs,
                                 const LandmarkGradients& gradients, const Context& context = {});

}  // namespace attention_grid
