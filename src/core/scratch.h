// Tensors in a call's scratch memory.
#pragma once

#include "core/call.h"

namespace attention_grid {

/// A new row-major tensor. Axes of size 1 get stride 0, which marks a broadcast bias gradient.
[[gnu::always_inline]] inline Strided allocate_tensor(DType dtype, Extents extents, Call& call) {
  const int64_t head = extents.rows * extents.columns;
  const int64_t batch = extents.heads * head;
  return {call.allocate<uint8_t>(extents.batch * batch * size_of(dtype)),
          dtype,
          extents.batch == 1 ? 0 : batch,
          extents.heads == 1 ? 0 : head,
          extents.rows == 1 ? 0 : extents.columns,
          extents.columns == 1 ? 0 : 1};
}

}  // namespace attention_grid
