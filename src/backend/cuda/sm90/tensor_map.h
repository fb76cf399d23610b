// The description of a tensor for TMA.
#pragma once

#include "backend/cuda/ptx/tma.h"
#include "core/portable.h"

namespace attention_grid::cuda::sm90 {

/// For boxes of `rows` rows by 64 columns of 16-bit elements, stored as a panel of a SharedTile.
/// A map has no strides of 0, so an axis with one gets size 1, and must be read at index 0.
ptx::TensorMap make_tensor_map(const Strided& x, Extents extents, int rows);

}  // namespace attention_grid::cuda::sm90
