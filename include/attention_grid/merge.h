// Joins attention results that were computed over disjoint sets of keys.
#pragma once

#include <span>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// An attention result, or its gradient.
struct AttentionPart {
  View out;  ///< [B, H, N, Dv].
  View lse;  ///< [B, H, N] in accumulator_dtype(out.dtype); -inf marks a row that saw nothing.
};

/// The `lse` of `merged` may be left out. No result may share memory with a part.
void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged,
                     const Context& context = {});

/// Overwrites `part_gradients`. The `lse` of `merged_gradient` may be left out.
void merge_attention_backward(std::span<const AttentionPart> parts,
                              const AttentionPart& merged_gradient,
                              std::span<const AttentionPart> part_gradients,
                              const Context& context = {});

}  // namespace attention_grid
