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

struct HierarchicalKernels {
  void (*forward)(const HierarchicalProblem&, Call&);
  void (*backward)(const HierarchicalProblem&, const Gradients&, Call&);
};

}  // namespace attention_grid
