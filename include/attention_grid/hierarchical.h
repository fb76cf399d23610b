// Hierarchical attention (H-Transformer-1D): near tokens exactly, far ones ever more coarsely.
#pragma once

#include <cstdint>
#include <optional>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// With b = block_size, the pair (i, j) has level l = floor(log2((i / b) XOR (j / b))), or 0 in one
/// block. Its logit is scale times the product of the means of q and of k over the valid tokens of
/// the aligned runs of 2^l that hold i and j. The causal form does not pool q. Positions count from
/// each sequence's first valid token, and the output of a padded token is 0.
struct HierarchicalInputs {
  View q;         ///< [B, H, Nq, D]. Nq = Nk, or in the causal form the last Nq <= Nk tokens.
  View k;         ///< [B, Hkv, Nk, D], with Nk <= 2^24.
  View v;         ///< [B, Hkv, Nk, Dv].
  View key_mask;  ///< Optional boolean [B, Nk]; false is padding.
  std::int64_t block_size = 16;
  bool causal = false;
  std::optional<double> scale;  ///< 1 / sqrt(D) by default.
};

struct HierarchicalOutputs {
  View out;    ///< [B, H, Nq, Dv].
  View stats;  ///< Opaque, optional, and needed for the gradient: in the accumulator dtype,
               ///< [B, H, Nq, 2] in the causal form and else [B, H, 2 Nq + 512, 4].
};

struct HierarchicalGradients {
  View out;  ///< Input: the gradient of `out`.
  View q;
  View k;
  View v;
};

void hierarchical_attention(const HierarchicalInputs& inputs, const HierarchicalOutputs& outputs,
                            const Context& context = {});

void hierarchical_attention_backward(const HierarchicalInputs& inputs,
                                     const HierarchicalOutputs& outputs,
                                     const HierarchicalGradients& gradients,
                                     const Context& context = {});

}  // namespace attention_grid
