// Which page holds each key of each sequence.
#pragma once

#include "core/portable.h"

namespace attention_grid::paged {

struct PageTable {
  Strided entries;  ///< On the batch and column axes. When absent, page b holds sequence b.
  Strided lengths;  ///< When absent, each is `capacity`.
  int32_t pages = 0;
  int32_t page_size = 0;
  int32_t capacity = 0;  ///< Of a sequence, in tokens.

  /// Not clamped to the capacity, so that an overflowing sequence keeps its earlier tokens.
  AG_INLINE int64_t length(int64_t b) const {
    return lengths ? clamped<int64_t>(lengths.integer(b, 0), 0, INT32_MAX) : capacity;
  }

  AG_INLINE int64_t page(int64_t b, int32_t key) const {
    return entries ? entries.integer(b, 0, 0, key / page_size) : b;
  }

  AG_INLINE int64_t nearest(int64_t page) const { return clamped<int64_t>(page, 0, pages - 1); }
};

}  // namespace attention_grid::paged
