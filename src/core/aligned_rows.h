// The layout that a GPU reads and writes fastest.
#pragma once

#include "core/portable.h"

namespace attention_grid {

/// Whether the rows are made of whole, aligned 16-byte pieces, as cp.async and TMA need, and lie
/// less than 2^31 bytes apart, which makes a row's address one multiply-add.
AG_INLINE bool has_aligned_rows(const Strided& x, int64_t width) {
  const int64_t bytes = (x.batch | x.head | x.row | width) * size_of(x.dtype);
  return x.column == 1 && greater(x.row, -x.row) * size_of(x.dtype) < int64_t{1} << 31 &&
         (bytes | reinterpret_cast<int64_t>(x.data)) % 16 == 0;
}

}  // namespace attention_grid
