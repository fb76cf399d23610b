// A validated merge of softmax results over disjoint sets of keys.
#pragma once

#include "core/call.h"

namespace attention_grid {

/// A row's denominator is sum * exp(row_max * unit). The two stay apart, since one fp32 number
/// would lose the sum beside a huge maximum.
struct MergePart {
  Strided out;
  Strided row_max;
  Strided sum;  ///< 1 when absent, which makes `row_max` a log-sum-exp.
};

struct Merge {
  const MergePart* parts = nullptr;
  int32_t count = 0;
  Extents extents;  ///< Of each `out`.
  double unit = 1;
  bool in_place = false;  ///< Whether the result's `out` is that of the first part.
};

/// The arrays of parts are the host's.
struct MergeKernels {
  /// `lse` and the `row_max` and `sum` of `result` are optional.
  void (*forward)(Merge, const MergePart& result, const Strided& lse, Call&);

  /// For parts with no `sum`. Each `row_max` holds the gradient of a log-sum-exp.
  void (*backward)(Merge, const MergePart& gradient, const MergePart* results, Call&);
};

}  // namespace attention_grid
