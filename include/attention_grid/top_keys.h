// The indexer of top-k attention (DeepSeek-V3.2), whose result suits patterns::selected.
#pragma once

#include <optional>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// Key j has the score sum over h of weights[b, h, r] * relu(scale * q[b, h, r] . k[b, j]) for the
/// query in row r, at position r + Nk - Nq.
struct TopKeysInputs {
  View q;         ///< [B, H, Nq, D].
  View k;         ///< [B, Nk, D], of q's dtype.
  View weights;   ///< [B, H, Nq], in the accumulator dtype.
  View key_mask;  ///< Optional booleans [B, Nk]; false hides a key.
  bool causal = true;
  std::optional<double> scale;  ///< D^-1/2 when absent.
};

/// Writes `indices`, i32 [B, Nq, top_k]: the best visible keys in rising order, and then -1. Ties
/// go to the lower index, and a NaN counts as the highest score. It has no gradient.
void top_keys(const TopKeysInputs& inputs, const View& indices, const Context& context = {});

}  // namespace attention_grid
