// A validated call of top_keys.
#pragma once

#include "core/call.h"

namespace attention_grid {

/// `batch`, `queries` and `top_k` are positive. The other sizes may be 0.
struct TopKeysProblem {
  int64_t batch = 0;
  int32_t heads = 0;
  int32_t queries = 0;
  int32_t keys = 0;
  int32_t head_dim = 0;
  int32_t top_k = 0;
  bool causal = true;
  double scale = 1;

  Strided q;
  Strided k;         ///< Batch, row and column.
  Strided weights;   ///< Batch, head and row.
  Strided key_mask;  ///< Batch and column.
  Strided indices;   ///< Batch, row and column.

  /// The query in this row sees no key from here on.
  AG_INLINE int32_t reach(int32_t row) const {
    return causal ? greater(row + keys - queries + 1, 0) : keys;
  }
};

struct TopKeysKernels {
  void (*top_keys)(const TopKeysProblem&, Call&);
};

}  // namespace attention_grid
