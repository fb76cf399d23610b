// The tangents of a merge and of its gradient. They follow the formulas of attention
// (problem/attention/tangent.h), with each part's lse for a logit and its output for a value.
#pragma once

#include "problem/merge/problem.h"

namespace attention_grid {

/// Each `row_max` is a log-sum-exp, its tangent or its gradient.
struct MergeTangent {
  Merge merge;
  const MergePart* along;  ///< For each direction and part. An absent tensor stands for zeros.
  int order;
};

/// Only the CPU has them. The `row_max` of `result` and of `gradient` is optional.
struct MergeTangentKernels {
  void (*forward)(const MergeTangent&, const MergePart& result, Call&);
  void (*backward)(const MergeTangent&, const MergePart& gradient, const MergePart* results, Call&);
};

}  // namespace attention_grid
