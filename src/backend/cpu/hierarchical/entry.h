// The hierarchical kernels of one target.
#pragma once

#include "core/call.h"
#include "problem/hierarchical/problem.h"

namespace attention_grid::cpu::AG_TARGET {

void causal_hierarchy(const HierarchicalProblem& problem, Call& call);
void causal_hierarchy_backward(const HierarchicalProblem& problem, const Gradients& gradients,
                               Call& call);

void bidirectional_hierarchy(const HierarchicalProblem& problem, Call& call);
void bidirectional_hierarchy_backward(const HierarchicalProblem& problem,
                                      const Gradients& gradients, Call& call);

/// About how many multiply-adds the forward pass takes, with pooling counted as 64 keys.
AG_INLINE double hierarchy_cost(const HierarchicalProblem& problem) {
  const Problem& p = problem.attention;
  return static_cast<double>(p.batch) * p.heads * p.plan.keys * (3.0 * problem.pyramid.block + 64) *
         (p.head_dim + p.value_dim + 16);
}

}  // namespace attention_grid::cpu::AG_TARGET
