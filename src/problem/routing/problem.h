// A validated call of soft_top_k or route, or of their gradients.
#pragma once

#include "core/call.h"

namespace attention_grid {

struct Routing {
  Strided scores;  ///< Batch and column, as is the mask.
  Strided mask;
  int64_t batch = 0;
  int32_t length = 0;
  double k = 0;
  double epsilon = 1;
  int32_t take = 0;
  int32_t run = 0;
  int32_t queries = 0;
  int32_t choices = 1;

  /// Whether `weights` has a column for each token, and not for each rank.
  bool by_token = false;

  Strided weights;  ///< Batch, row (the choice) and column. With `scores_gradient`, their gradient.
  Strided indices;
  Strided runs;
  Strided scores_gradient;

  /// Tokens are sorted, and then taken in, this many at a time.
  AG_INLINE int32_t chunk() const { return greater(run == 0 ? length : lesser(run, length), 1); }
  AG_INLINE int32_t chunks() const { return ceil_div(length, chunk()); }
};

struct RoutingKernels {
  void (*route)(const Routing&, Call&);
};

}  // namespace attention_grid
