// The description of a tensor for TMA.
#pragma once

#include "core/portable.h"
#include "cuda/ptx/tma.h"

namespace attention_grid::cuda::sm90 {

/// For boxes of `rows` rows by 64 columns of 16-bit elements, stored as a panel of a SharedTile.
ptx::TensorMap make_tensor_map(const Strided& x, Extents extents, int rows);

}  // namespace attention_grid::cuda::sm90
