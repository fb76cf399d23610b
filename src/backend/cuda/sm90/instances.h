// The kernels that are compiled: two dtypes by three widths.
#pragma once

#include "problem/attention/problem.h"

namespace attention_grid::cuda::sm90 {

inline constexpr int kLargestHeadDim = 256;

/// Calls `body.operator()<dtype, width>()` with the narrowest width that holds the problem's.
/// Columns past the problem's own are loaded as zeros and not stored.
template <class Body>
void with_instance(const Problem& p, const Body& body) {
  const auto with_width = [&]<DType kType>() {
    const int32_t width = greater(p.head_dim, p.value_dim);
    if (width <= 64) return body.template operator()<kType, 64>();
    if (width <= 128) return body.template operator()<kType, 128>();
    return body.template operator()<kType, kLargestHeadDim>();
  };
  if (p.q.dtype == DType::f16) return with_width.template operator()<DType::f16>();
  return with_width.template operator()<DType::bf16>();
}

}  // namespace attention_grid::cuda::sm90
