// Fits a problem to the compiled kernels: their dtypes, widths and layouts.
#pragma once

#include <type_traits>

#include "backend/cuda/common/pack.h"
#include "backend/cuda/sm80/jobs.h"

namespace attention_grid::cuda::sm80 {

inline int32_t widest(const Problem& p) { return greater(p.head_dim, p.value_dim); }

/// Only the f32 kernels take heads in slices, so they also serve 16-bit heads wider than 256.
inline DType kernel_dtype(const Problem& p) { return widest(p) > 256 ? DType::f32 : p.q.dtype; }

inline Variant fastest_variant(const Problem& p, DType dtype) {
  const int32_t width = widest(p) <= 64 ? 64 : widest(p) <= 128 || dtype == DType::f32 ? 128 : 256;
  return {width, dtype == DType::f32 || width == 256 || !scoring_of(p).bare || p.dropout > 0};
}

/// Returns `use(std::integral_constant<DType, dtype>{})`.
template <class Use>
auto with_dtype(DType dtype, const Use& use) {
  if (dtype == DType::bf16) return use(std::integral_constant<DType, DType::bf16>{});
  if (dtype == DType::f16) return use(std::integral_constant<DType, DType::f16>{});
  return use(std::integral_constant<DType, DType::f32>{});
}

inline Extents query_extents(const Problem& p, int32_t width) {
  return {p.batch, p.heads, p.plan.queries, width};
}

inline Extents key_extents(const Problem& p, int32_t width) {
  return {p.batch, p.kv_heads, p.plan.keys, width};
}

inline Problem with_aligned_inputs(Problem p, DType dtype, Call& call) {
  p.q = with_aligned_rows(p.q, query_extents(p, p.head_dim), dtype, call);
  p.kv.k = with_aligned_rows(p.kv.k, key_extents(p, p.head_dim), dtype, call);
  p.kv.v = with_aligned_rows(p.kv.v, key_extents(p, p.value_dim), dtype, call);
  return p;
}

/// Whether a kernel of `dtype` can write the tensor in place.
inline bool is_writable(const Strided& x, int32_t width, DType dtype) {
  return x.dtype == dtype && has_aligned_rows(x, width);
}

}  // namespace attention_grid::cuda::sm80
