// Tensors that are broadcast along some axes, which then have stride 0.
#pragma once

#include "core/portable.h"

namespace attention_grid {

/// The sizes of a tensor that is broadcast to `all`.
AG_INLINE Extents own_extents(const Strided& tensor, const Extents& all) {
  return {tensor.batch == 0 ? 1 : all.batch, tensor.head == 0 ? 1 : all.heads,
          tensor.row == 0 ? 1 : all.rows, tensor.column == 0 ? 1 : all.columns};
}

}  // namespace attention_grid
