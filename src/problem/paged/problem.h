// Copies between tokens and pages, and the key map that lets the CUDA engine read pages in place.
#pragma once

#include "core/call.h"
#include "plan/spec.h"
#include "problem/paged/table.h"

namespace attention_grid::paged {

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
