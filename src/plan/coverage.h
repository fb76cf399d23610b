// A quick verdict on a whole rectangle of pairs, which spares most cells a bitmap.
#pragma once

#include "plan/rule.h"

namespace attention_grid {

/// In this order, an intersection is the minimum and a union the maximum.
enum class Coverage : uint8_t { none, unknown, all };

AG_INLINE Coverage opposite(Coverage coverage) {
  if (coverage == Coverage::unknown) return coverage;
  return coverage == Coverage::all ? Coverage::none : Coverage::all;
}

/// The queries from `top` to `bottom`, both included, by some key rows. It is not empty.
struct Patch {
  Query top;
  Query bottom;
  Span keys;

  AG_INLINE Span rows() const { return {top.row, bottom.row + 1}; }
  AG_INLINE Span positions() const { return {top.position, bottom.position + 1}; }
};

namespace coverage_detail {

// Sorted tokens make wide patches; reading more entries than this would not pay.
inline constexpr int32_t kMostEntries = 4 * kCell;

AG_INLINE bool contains(Span outer, Span inner) {
  return outer.begin <= inner.begin && inner.end <= outer.end;
}

AG_INLINE Coverage of_flags(const Strided& flags, const Query& where, Span rows, Span columns) {
  const int64_t entries = int64_t{rows.end - rows.begin} * (columns.end - columns.begin);
  if (entries > kMostEntries) return Coverage::unknown;
  int32_t set = 0;
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    for (int32_t column = columns.begin; column < columns.end; ++column) {
      set += flags.flag(where.b, where.h, row, column) ? 1 : 0;
    }
  }
  if (set == 0) return Coverage::none;
  return set == entries ? Coverage::all : Coverage::unknown;
}

AG_INLINE Coverage of_tokens(const Strided& flags, const Query& where, Span tokens) {
  return flags ? of_flags(flags, where, {0, 1}, tokens) : Coverage::all;
}

struct IdRange {
  int64_t low = INT64_MAX;
  int64_t high = INT64_MIN;
};

AG_INLINE IdRange id_range(const Strided& ids, const Query& where, Span tokens) {
  if (tokens.end - tokens.begin > kMostEntries) return {INT64_MIN, INT64_MAX};
  IdRange range;
  for (int32_t token = tokens.begin; token < tokens.end; ++token) {
    const int64_t id = ids.integer(where.b, where.h, 0, token);
    range = {lesser(range.low, id), greater(range.high, id)};
  }
  return range;
}

AG_INLINE Coverage of_group(const Rule& rule, const Patch& patch, Span query_tokens) {
  const IdRange query = id_range(rule.first, patch.top, query_tokens);
  const IdRange key = id_range(rule.second, patch.top, patch.keys);
  if (query.high < key.low || key.high < query.low) return Coverage::none;
  return query.low == key.high && query.high == key.low ? Coverage::all : Coverage::unknown;
}

AG_INLINE Coverage of_blocks(const Rule& rule, const Patch& patch) {
  if (patch.bottom.position < 0) return Coverage::none;
  if (patch.top.position < 0) return Coverage::unknown;
  const int32_t size = rule.numbers[0];
  return of_flags(rule.first, patch.top,
                  {patch.top.position / size, patch.bottom.position / size + 1},
                  {patch.keys.begin / size, ceil_div(patch.keys.end, size)});
}

AG_INLINE Coverage of_range(const Rule& rule, const Patch& patch) {
  const Span top = rule.range(patch.top);
  const Span bottom = rule.range(patch.bottom);
  if (overlap({top.begin, bottom.end}, patch.keys).empty()) return Coverage::none;
  return rule.is_interval() && contains(overlap(top, bottom), patch.keys) ? Coverage::all
                                                                          : Coverage::unknown;
}

AG_INLINE Coverage of_intervals(const Rule& rule, const Patch& patch) {
  if (patch.bottom.row - patch.top.row >= kMostEntries) return Coverage::unknown;
  bool some = false;
  bool all = true;
  for (Query query = patch.top; query.row <= patch.bottom.row; ++query.row) {
    const Span seen = rule.range(query);
    some |= !overlap(seen, patch.keys).empty();
    all &= contains(seen, patch.keys);
  }
  if (!some) return Coverage::none;
  return all ? Coverage::all : Coverage::unknown;
}

}  // namespace coverage_detail

AG_INLINE Coverage coverage(const Rule& rule, const Patch& patch) {
  using namespace coverage_detail;
  const bool among_keys = contains({0, rule.keys}, patch.positions());
  switch (rule.kind) {
    case Rule::Kind::keep:
      return lesser(of_tokens(rule.first, patch.top, patch.rows()),
                    of_tokens(rule.second, patch.top, patch.keys));
    case Rule::Kind::global:
      return greater(
          among_keys ? of_tokens(rule.first, patch.top, patch.positions()) : Coverage::unknown,
          of_tokens(rule.first, patch.top, patch.keys));
    case Rule::Kind::buckets:
      return of_group(rule, patch, patch.rows());
    case Rule::Kind::documents:
      return among_keys ? of_group(rule, patch, patch.positions()) : Coverage::unknown;
    case Rule::Kind::blocks:
      return of_blocks(rule, patch);
    case Rule::Kind::intervals:
      return of_intervals(rule, patch);
    default:
      return of_range(rule, patch);
  }
}

}  // namespace attention_grid
