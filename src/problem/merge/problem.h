// A validated merge of softmax results over disjoint sets of keys.
#pragma once

#include "core/portable.h"

namespace attention_grid {

/// A row's denominator is sum * exp(top * unit). The two stay apart, since one fp32 number would
/// lose the sum beside a huge top.
struct MergePart {
  Strided out;
  Strided top;
  Strided sum;  ///< 1 when absent, which makes `top` a log-sum-exp.
};

struct Merge {
  const MergePart* parts = nullptr;
  int32_t count = 0;
  Extents extents;  ///< Of each `out`.
  double unit = 1;
  bool in_place = false;  ///< Whether the result's `out` is that of the first part.
};

}  // namespace attention_grid
