// Bodies that each write one element.
#pragma once

#include "core/portable.h"

namespace attention_grid {

struct Zero {
  Strided tensor;
  Extents extents;

  AG_INLINE void operator()(int64_t row, int64_t column) const {
    const int64_t head = row / extents.rows;
    const int64_t offset =
        tensor.offset(head / extents.heads, head % extents.heads, row % extents.rows, column);
    const int size = size_of(tensor.dtype);
    for (int byte = 0; byte < size; ++byte) {
      static_cast<uint8_t*>(tensor.data)[offset * size + byte] = 0;
    }
  }
};

struct ClampLengths {
  Strided lengths;
  int32_t keys;
  int32_t* result;

  AG_INLINE void operator()(int64_t /*row*/, int64_t b) const {
    result[b] = static_cast<int32_t>(clamped<int64_t>(lengths.integer(b, 0), 0, keys));
  }
};

}  // namespace attention_grid
