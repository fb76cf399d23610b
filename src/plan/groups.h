// Joins groups, such as documents & buckets, into one whose ids stand for pairs of ids.
#pragma once

#include "plan/order.h"

namespace attention_grid {

/// Rows 2t and 2t + 1 of the sort hold the keys' ids under the two groups, for table t.
struct GroupIds {
  Rule groups[2];
  TableGrid grid;

  AG_INLINE SortKey operator()(int64_t row, int32_t key) const {
    return {0, groups[row % 2].key_id(grid.b(row / 2), grid.h(row / 2), key)};
  }
};

/// An id's rank among the keys' ids takes 30 bits, so two ranks fit in one id. Row 2t of the grid
/// writes those of table t's queries, and row 2t + 1 those of its keys.
struct PairIds {
  static constexpr int64_t kNoMatch = -1;

  GroupIds source;
  Plan band;
  const int64_t* sorted_ids;
  int64_t* pair_ids;
  int32_t columns;

  AG_INLINE void operator()(int64_t row, int64_t column) const {
    const int64_t table = row / 2;
    const bool is_key = row % 2 == 1;
    const auto token = static_cast<int32_t>(column);
    if (token >= (is_key ? band.keys : band.queries)) return;
    const Query query = query_in_row(band, source.grid.b(table), source.grid.h(table), token);
    int64_t pair = 0;
    for (int i = 0; i < 2 && pair != kNoMatch; ++i) {
      const Rule& group = source.groups[i];
      int64_t found = kNoMatch;
      if (is_key || group.admits(query)) {
        found = rank(2 * table + i,
                     is_key ? group.key_id(query.b, query.h, token) : group.query_id(query));
      }
      pair = found == kNoMatch ? kNoMatch : pair * band.keys + found;
    }
    pair_ids[row * columns + column] = pair;
  }

  AG_INLINE int64_t rank(int64_t row, int64_t id) const {
    const int64_t* ids = sorted_ids + row * band.keys;
    const int32_t place = first_where({0, band.keys}, [&](int32_t at) { return ids[at] >= id; });
    return place < band.keys && ids[place] == id ? place : kNoMatch;
  }
};

template <class Policy>
Rule join_two_groups(const GroupIds& source, const Plan& band, Call& call) {
  const int64_t rows = 2 * source.grid.count();
  const int32_t columns = greater(band.queries, band.keys);
  auto* pair_ids = call.allocate<int64_t>(rows * columns);
  const Call::Scope scope(call);
  const Sorted sorted = allocate_sorted(rows, band.keys, true, call);
  Policy policy(call);
  policy.sort(rows, band.keys, source, sorted);
  policy.for_each(rows, columns, 2000, PairIds{source, band, sorted.ids, pair_ids, columns});

  const Table<int64_t> table = source.grid.table(pair_ids, 2 * int64_t{columns});
  return {Rule::Kind::buckets,
          band.keys,
          {},
          {pair_ids, DType::i64, table.batch, table.head, 0, 1},
          {pair_ids + columns, DType::i64, table.batch, table.head, 0, 1}};
}

/// Sets `structure.group` to a factor that implies all the other groups.
template <class Policy>
void join_groups(Structure& structure, TableGrid grid, const Plan& band, Call& call) {
  for (int i = 0; i < structure.count; ++i) {
    Rule& rule = structure.rules[i];
    if (!rule.is_group()) continue;
    if (structure.group >= 0) {
      rule = join_two_groups<Policy>({{structure.rules[structure.group], rule}, grid}, band, call);
    }
    structure.group = i;
  }
}

}  // namespace attention_grid
