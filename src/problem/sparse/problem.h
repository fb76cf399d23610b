// The validated ops of attention_grid/sparse.h. Tokens lie along the row axis.
#pragma once

#include "core/call.h"
#include "core/portable.h"

namespace attention_grid::sparse {

struct Hashing {
  Strided projections;
  Strided ids;
  Extents extents;
  int32_t buckets;
};

/// Sorts by `keep` and writes `counts`, or sorts by `ids` and writes `sorted_ids`.
struct Ordering {
  Strided keep;
  Strided ids;
  Strided index;
  Strided counts;
  Strided sorted_ids;
  Extents extents;
};

struct Padding {
  Strided index;
  Strided counts;
  Strided out;
  Extents extents;
  int64_t pad;
};

/// Row m of `selected` belongs to row index[m] of `all`.
struct Selection {
  Strided all;
  Strided selected;
  Strided index;
  Extents extents;  ///< Of `all`.
  int32_t count;    ///< The rows of `selected`.
};

struct Merging {
  Strided q_positions;
  Strided k_positions;
  Strided queries;
  Strided keys;
  Strided slots;
  Extents extents;  ///< Of the timeline.
  int32_t query_count;
  bool keys_first;
};

/// Each is called with at least one sequence and one head.
struct Kernels {
  void (*hash)(const Hashing&, Call&);
  void (*order)(const Ordering&, Call&);
  void (*pad)(const Padding&, Call&);
  void (*gather)(const Selection&, Call&);
  void (*scatter_sums)(const Selection&, Call&);
  void (*merge)(const Merging&, Call&);
};

}  // namespace attention_grid::sparse
