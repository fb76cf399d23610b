// The stable sort behind plans.
#pragma once

#include "core/call.h"
#include "core/policy.h"

namespace attention_grid::cuda {

struct alignas(16) SortEntry {
  int64_t id;
  int32_t tier;
  int32_t column;
};

/// Sorts each row of `entries` [rows][columns] by tier and id, and overwrites them in doing so.
void sort_rows(SortEntry* entries, int64_t rows, int32_t columns, const Sorted& sorted, Call& call);

}  // namespace attention_grid::cuda
