// Copies between tokens and pages, and the key map that lets the engine read pages in place.
#pragma once

#include "core/call.h"
#include "plan/spec.h"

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

struct Copy {
  PageTable table;
  Strided pages;
  Strided tokens;
  Extents extents;      ///< Of `tokens`.
  bool append = false;  ///< Writes the last tokens of each sequence. Otherwise reads all of them.
  Strided new_lengths;
};

/// Sends each key slot of a plan to its row in the pool, in which pages lie `page_rows` rows apart.
struct MapKeys {
  PageTable table;
  Plan plan;
  TableGrid grid;
  int32_t page_rows;
  int32_t* rows;
  int32_t* in_order;  ///< One flag for all tables, which is cleared.
};

struct Kernels {
  void (*copy)(const Copy&, Call&);
  void (*map_keys)(const MapKeys&, Call&);
};

}  // namespace attention_grid::paged
