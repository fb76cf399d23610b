// A validated call of hierarchical attention, as both back ends receive it.
#pragma once

#include "core/call.h"
#include "problem/attention/problem.h"
#include "problem/hierarchical/pyramid.h"

namespace attention_grid {

/// `attention` has at least one query. Without a causal rule it always has `stats`, with a row for
/// each node of the pyramid.
struct HierarchicalProblem {
  Problem attention;
  Strided mask;
  hierarchical::Pyramid pyramid;
};

namespace cuda {
void hierarchical_attention(const HierarchicalProblem& problem, Call& call);
void hierarchical_attention_backward(const HierarchicalProblem& problem, const Gradients& gradients,
                                     Call& call);
}  // namespace cuda

}  // namespace attention_grid
