// The sort of policy.h on the caller's CPU threads.
#pragma once

#include "core/policy.h"

namespace attention_grid::cpu {

/// The SortKeys of neighbouring columns.
struct SortKeys {
  uint8_t* tiers;
  int64_t* ids;
  int32_t count;
};

struct SortSource {
  int64_t rows;
  int32_t columns;
  const void* state;

  /// Fills in the keys of a row from the column `first` on.
  void (*read)(const void* state, int64_t row, int32_t first, const SortKeys& keys);
};

void sort_rows(const SortSource& source, const Sorted& sorted, Call& call);

}  // namespace attention_grid::cpu
