// The attention kernels of one target.
#pragma once

#include "attention/problem.h"
#include "core/call.h"

namespace attention_grid::cpu::AG_TARGET {

void attention(const Problem& problem, Call& call);
void attention_backward(const Problem& problem, const Gradients& gradients, Call& call);

/// About how many multiply-adds the forward pass takes.
AG_INLINE double forward_cost(const Problem& p) {
  const int64_t keys = lesser<int64_t>(p.plan.keys, int64_t{p.plan.left} + p.plan.right + 1);
  return static_cast<double>(p.batch) * p.heads * p.plan.queries *
         static_cast<double>(greater<int64_t>(keys, 16)) * (p.width + p.value_width + 16);
}

}  // namespace attention_grid::cpu::AG_TARGET
