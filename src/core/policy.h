// Work of linear cost, such as planning and merging, is written once for every back end: as small
// function objects, run by a *policy* that supplies three data-parallel primitives.
//
//   class Policy {
//     // Whether the host can read the results, and one thread should take many neighbouring items.
//     static constexpr bool kOnHost;
//
//     explicit Policy(Call& call);
//
//     // Calls body(int64_t row, int64_t column) for each cell of a grid, in any order. Either size
//     // may be 0. Neighbouring columns touch neighbouring memory. One call takes about as long as
//     // `cost` multiply-adds of a kernel. Bodies are trivially copyable and smaller than 4 KB.
//     template <class Body>
//     void for_each(int64_t rows, int64_t columns, double cost, const Body& body);
//
//     // Calls body(const Team& team, int64_t row) on each member of a team (see team.h) for each
//     // row, which has about `columns` items to share out. `cost` is that of a whole row.
//     template <class Body>
//     void for_each_team(int64_t rows, int32_t columns, double cost, const Body& body);
//
//     // Sorts the columns of each row by the SortKey key(int64_t row, int32_t column), stably.
//     // `rows` is positive; `columns` may be 0.
//     template <class Key>
//     void sort(int64_t rows, int32_t columns, const Key& key, const Sorted& sorted);
//   };
//
// Each primitive sees what the ones before it wrote.
#pragma once

#include "core/call.h"
#include "core/portable.h"

namespace attention_grid {

inline constexpr int32_t kTiers = 3;

/// Ordered by tier, then by id. Ids mostly span a small range, are often all 0, and often come in
/// order already. The last tier holds what is left out, and all of its ids are 0.
struct SortKey {
  int32_t tier = 0;  ///< Within [0, kTiers).
  int64_t id = 0;
};

/// What is known about a sorted row as a whole.
struct SortSummary {
  int32_t first_tier_end = 0;   ///< The number of keys of tier 0.
  int32_t second_tier_end = 0;  ///< The number of keys of tiers 0 and 1.
  int32_t in_order = 0;         ///< 1 when no column has moved, else 0.
};

struct Sorted {
  int32_t* columns = nullptr;        ///< [rows][columns]: where each place's key came from.
  int64_t* ids = nullptr;            ///< [rows][columns]: its id. Null when all ids are 0.
  SortSummary* summaries = nullptr;  ///< [rows].
};

inline Sorted allocate_sorted(int64_t rows, int32_t columns, bool with_ids, Call& call) {
  return {call.allocate<int32_t>(rows * columns),
          with_ids ? call.allocate<int64_t>(rows * columns) : nullptr,
          call.allocate<SortSummary>(rows)};
}

}  // namespace attention_grid
