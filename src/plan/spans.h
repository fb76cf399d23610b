// Each query's spans of key slots.
#pragma once

#include "plan/order.h"

namespace attention_grid {

/// Finds the slots of one tier that hold an id and a range of rows. Neighbouring queries have
/// neighbouring answers, so each search first tries a few steps from the last.
class SlotFinder {
 public:
  AG_INLINE SlotFinder(const int32_t* rows, const int64_t* ids, Span tier)
      : rows_(rows), ids_(ids), tier_(tier) {}

  AG_INLINE Span find(int64_t id, Span rows) {
    if (rows.empty() || tier_.empty()) return {};
    last_ = {seek(id, rows.begin, last_.begin), seek(id, rows.end, last_.end)};
    return last_;
  }

 private:
  AG_INLINE int32_t seek(int64_t id, int32_t row, int32_t hint) const {
    const auto reached = [&](int32_t slot) {
      if (ids_ != nullptr && ids_[slot] != id) return ids_[slot] > id;
      return rows_[slot] >= row;
    };
    if (hint < 0 || (hint > tier_.begin && reached(hint - 1))) return first_where(tier_, reached);
    const int32_t nearby = lesser(hint + 8, tier_.end);
    for (; hint < nearby; ++hint) {
      if (reached(hint)) return hint;
    }
    return first_where({nearby, tier_.end}, reached);
  }

  const int32_t* rows_;
  const int64_t* ids_;
  Span tier_;
  Span last_{-1, -1};
};

AG_INLINE Span or_empty(Span span) { return span.empty() ? Span{} : span; }

/// One call writes the spans of `run` query slots.
struct WriteSpans {
  Plan plan;  ///< With its index maps.
  Structure structure;
  KeyOrder order;
  TableGrid grid;
  RowSpans* spans;
  int32_t run;

  AG_INLINE void operator()(int64_t table, int64_t piece) const {
    const int64_t b = grid.b(table);
    const int64_t h = grid.h(table);
    const int32_t prefix = structure.shared_prefix(b);
    const SortSummary tiers = order.rows ? *order.summary.at(b, h) : SortSummary{};
    const int64_t* ids = order.ids ? order.ids.at(b, h) : nullptr;
    const int32_t* key_rows = order.rows ? order.rows.at(b, h) : nullptr;
    const Span ordinary{tiers.first_tier_end, tiers.second_tier_end};
    SlotFinder near(key_rows, ids, ordinary);
    SlotFinder fixed(key_rows, ids, structure.subtracts ? ordinary : Span{0, ordinary.begin});

    const Span slots = piece_of(piece, run, plan.queries);
    for (int32_t slot = slots.begin; slot < slots.end; ++slot) {
      const Query query = query_in_row(plan, b, h, plan.query_row(b, h, slot));
      RowSpans result;
      if (structure.admits(query)) {
        result = rows_seen(query, prefix);
        if (order.rows) {
          const int64_t id = ids != nullptr ? structure.rules[structure.group].query_id(query) : 0;
          result = {near.find(id, result.near), fixed.find(id, result.fixed)};
        } else if (structure.splits_shared) {
          result = {overlap(result.near, {prefix, plan.keys}), overlap(result.fixed, {0, prefix})};
        }
      }
      spans[table * plan.queries + slot] = {or_empty(result.near), or_empty(result.fixed)};
    }
  }

  /// The key rows among which the query sees the keys of each of its spans.
  AG_INLINE RowSpans rows_seen(const Query& query, int32_t prefix) const {
    using Role = Structure::Role;
    const Span band = plan.row_spans(query.b, query.h, query.row).near;
    const Span outer = structure.narrow(band, Role::factor, query);
    if (!structure.has_shared) return {outer, {}};
    if (structure.is_global(query.b, query.position)) return {outer, outer};
    const Span near = structure.has_near ? structure.narrow(outer, Role::near, query) : Span{};
    if (structure.subtracts) {
      const Span left = overlap(outer, {prefix, plan.keys});
      if (near.empty()) return {left, {}};
      return {overlap(left, {near.end, plan.keys}), overlap(left, {0, near.begin})};
    }
    if (structure.splits_shared) return {near, outer};
    return {hull(near, overlap(outer, {0, prefix})), {}};
  }
};

}  // namespace attention_grid
