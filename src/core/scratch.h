// Tensors in a call's scratch memory.
#pragma once

#include "core/call.h"

namespace attention_grid {

/// Axes of size 1 get stride 0, which marks a broadcast bias gradient.
AG_INLINE Strided row_major(void* data, DType dtype, Extents extents) {
  const int64_t head = extents.rows * extents.columns;
  const int64_t batch = extents.heads * head;
  return {data,
          dtype,
          extents.batch == 1 ? 0 : batch,
          extents.heads == 1 ? 0 : head,
          extents.rows == 1 ? 0 : extents.columns,
          extents.columns == 1 ? 0 : 1};
}

/// A new row-major tensor.
[[gnu::always_inline]] inline Strided allocate_tensor(DType dtype, Extents extents, Call& call) {
  return row_major(call.allocate<uint8_t>(extents.row_count() * extents.columns * size_of(dtype)),
                   dtype, extents);
}

}  // namespace attention_grid
