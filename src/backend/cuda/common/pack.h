// Copies that bring a tensor into the layout that a kernel needs.
#pragma once

#include "core/call.h"
#include "problem/attention/problem.h"

namespace attention_grid::cuda {

/// allocate_tensor() with each row padded to a multiple of 8 columns.
Strided allocate_rows(Extents extents, DType dtype, Call& call);

/// Returns `x` if it has `dtype` and aligned rows, and otherwise a copy that has, padded with
/// zeros as by allocate_rows(). Axes that `x` broadcasts stay broadcast.
Strided with_aligned_rows(const Strided& x, Extents extents, DType dtype, Call& call);

/// Overwrites head h of `to` with the sum of heads [h * terms, (h + 1) * terms) of `from`, added in
/// order. `extents` are those of `to`; a `from` that is absent counts as zeros.
void sum_heads(const Strided& from, int32_t terms, const Strided& to, Extents extents, Call& call);

}  // namespace attention_grid::cuda
