// The index maps: shared tokens first and hidden ones last, and by id and then by row in between.
// In this order, the keys of one id within a range of rows are neighbours.
#pragma once

#include "core/call.h"
#include "core/policy.h"
#include "plan/spec.h"

namespace attention_grid {

inline constexpr int32_t kSharedTier = 0;
inline constexpr int32_t kOrdinaryTier = 1;
inline constexpr int32_t kHiddenTier = 2;

/// From a field of one row's SortSummary to that of the next.
inline constexpr int64_t kSummaryStride = sizeof(SortSummary) / sizeof(int32_t);

/// The first `key_tables` rows of the sort hold keys and the others queries, so that one launch
/// sorts both. The shorter side is filled up with hidden tokens, which stay last.
struct TokenOrder {
  Plan band;
  Structure structure;
  TableGrid grid;
  int64_t key_tables;

  AG_INLINE SortKey operator()(int64_t row, int32_t token) const {
    if (row < key_tables) return of_key(grid.b(row), grid.h(row), token);
    return of_query(query_in_row(band, grid.b(row - key_tables), grid.h(row - key_tables), token));
  }

  AG_INLINE SortKey of_key(int64_t b, int64_t h, int32_t key) const {
    if (key >= band.length(b) || !structure.admits_key(b, h, key)) return {kHiddenTier};
    const bool shared = structure.splits_shared &&
                        (key < structure.shared_prefix(b) || structure.is_global(b, key));
    return {shared ? kSharedTier : kOrdinaryTier,
            structure.group < 0 ? 0 : structure.rules[structure.group].key_id(b, h, key)};
  }

  AG_INLINE SortKey of_query(const Query& query) const {
    if (query.row >= band.queries || !structure.admits(query)) return {kHiddenTier};
    return {structure.is_global(query.b, query.position) ? kSharedTier : kOrdinaryTier,
            structure.group < 0 ? 0 : structure.rules[structure.group].query_id(query)};
  }
};

/// The sorted keys, as the search for spans reads them.
struct KeyOrder {
  Table<const int32_t> rows;
  Table<const int64_t> ids;  ///< Absent when all are 0.
  Table<const SortSummary> summary;
};

/// Whether every query sorts as the key of its own row does, as is usual in self-attention.
inline bool sorts_alike(const Structure& structure, const Plan& plan) {
  bool alike = plan.queries == plan.keys && !plan.lengths && !structure.has_shared;
  for (int i = 0; i < structure.count; ++i) {
    const Rule& rule = structure.rules[i];
    if (rule.kind == Rule::Kind::keep || rule.is_group()) alike &= rule.first == rule.second;
  }
  return alike && structure.sorts_keys;
}

/// Gives `plan` its index maps.
template <class Policy>
KeyOrder sort_tokens(const Structure& structure, TableGrid grid, Plan& plan, Call& call) {
  const int64_t key_tables = structure.sorts_keys ? grid.count() : 0;
  const int64_t first_query_table = sorts_alike(structure, plan) ? 0 : key_tables;
  const int64_t rows = structure.sorts_queries ? first_query_table + grid.count() : key_tables;
  if (rows == 0) return {};
  const int32_t columns =
      greater(structure.sorts_keys ? plan.keys : 0, structure.sorts_queries ? plan.queries : 0);
  const Sorted sorted = allocate_sorted(rows, columns, structure.group >= 0, call);
  Policy(call).sort(rows, columns, TokenOrder{plan, structure, grid, key_tables}, sorted);

  const auto publish = [&](int64_t first, Table<const int32_t>& map, Table<const int32_t>& flags) {
    bool identity = Policy::kOnHost;
    for (int64_t row = first; identity && row < first + grid.count(); ++row) {
      identity = sorted.summaries[row].in_order != 0;
    }
    if (identity) return;
    map = grid.table<const int32_t>(sorted.columns + first * columns, columns);
    flags = grid.table<const int32_t>(&sorted.summaries[first].in_order, kSummaryStride);
  };
  if (structure.sorts_queries) publish(first_query_table, plan.query_rows, plan.queries_in_order);
  if (!structure.sorts_keys) return {};
  publish(0, plan.key_rows, plan.keys_in_order);
  plan.key_counts = grid.table<const int32_t>(&sorted.summaries->second_tier_end, kSummaryStride);
  return {grid.table<const int32_t>(sorted.columns, columns),
          sorted.ids != nullptr ? grid.table<const int64_t>(sorted.ids, columns)
                                : Table<const int64_t>{},
          grid.table<const SortSummary>(sorted.summaries, 1)};
}

}  // namespace attention_grid
