// One branch of a pattern, split into what index maps and spans express and what needs cells.
#pragma once

#include "plan/mask_program.h"

namespace attention_grid {

/// How many tables a plan needs along the batch and head axes: 1 where they would all be alike.
struct TableGrid {
  int64_t batch = 1;
  int64_t heads = 1;

  AG_INLINE int64_t count() const { return batch * heads; }
  AG_INLINE int64_t b(int64_t table) const { return heads == 1 ? table : table / heads; }
  AG_INLINE int64_t h(int64_t table) const { return heads == 1 ? 0 : table % heads; }

  /// For tables that lie `stride` elements apart.
  template <class T>
  AG_INLINE Table<T> table(T* data, int64_t stride) const {
    return {data, batch == 1 ? 0 : heads * stride, heads == 1 ? 0 : stride};
  }
};

/// The slots of piece number `piece`, when `count` slots are cut into pieces of `size`.
AG_INLINE Span piece_of(int64_t piece, int32_t size, int32_t count) {
  const int32_t begin = static_cast<int32_t>(piece) * size;
  return {begin, lesser(begin + size, count)};
}

AG_INLINE Query query_in_row(const Plan& plan, int64_t b, int64_t h, int32_t row) {
  return {b, h, row, plan.position(b, row)};
}

/// The plan's band & each `factor` rule & (all `near` rules | any `shared` rule).
///
/// Factors are intervals, filters and groups. The union is optional; its near rules are intervals,
/// and its shared rules are prefixes and global tokens. It may be subtracted instead: global tokens
/// are then hidden, and a query's two spans are the keys before its near interval and those after
/// it.
struct Structure {
  enum class Role : uint8_t { factor, near, shared };

  Rule rules[kMaxRules];
  Role roles[kMaxRules] = {};
  int32_t count = 0;
  int32_t group = -1;  ///< The factor that is a group, once several have been joined.

  bool subtracts = false;
  bool has_near = false;
  bool has_shared = false;
  /// Whether shared keys get a span of their own. A prefix and a causal band make a single one.
  bool splits_shared = false;
  bool sorts_queries = false;
  bool sorts_keys = false;

  bool has_fixed_spans() const { return splits_shared || (subtracts && has_near); }

  AG_INLINE bool admits(const Query& query) const {
    for (int i = 0; i < count; ++i) {
      if (roles[i] == Role::factor && !rules[i].admits(query)) return false;
    }
    return !(subtracts && is_global(query.b, query.position));
  }

  AG_INLINE bool admits_key(int64_t b, int64_t h, int32_t key) const {
    for (int i = 0; i < count; ++i) {
      if (roles[i] == Role::factor && !rules[i].admits_key(b, h, key)) return false;
    }
    return !(subtracts && is_global(b, key));
  }

  /// What the rules of one role leave of `rows`.
  AG_INLINE Span narrow(Span rows, Role role, const Query& query) const {
    for (int i = 0; i < count; ++i) {
      if (roles[i] == role) rows = overlap(rows, rules[i].range(query));
    }
    return rows;
  }

  AG_INLINE int32_t shared_prefix(int64_t b) const {
    int32_t length = 0;
    for (int i = 0; has_shared && i < count; ++i) {
      if (roles[i] == Role::shared && rules[i].kind == Rule::Kind::prefix) {
        length = greater(length, rules[i].prefix_length(b));
      }
    }
    return length;
  }

  AG_INLINE bool is_global(int64_t b, int32_t position) const {
    for (int i = 0; has_shared && i < count; ++i) {
      if (rules[i].is_global(b, position)) return true;
    }
    return false;
  }
};

struct PlanSpec {
  /// All but the first are the plan's band & the `leaders` & `rest`, with no structure.
  enum class Form : uint8_t {
    spans,
    strips,       ///< For a neighbourhood, whose three axes lead.
    key_lists,    ///< For `selected`, which leads: see Selection::list_length.
    query_lists,  ///< The same: see Selection::choices.
  };

  Form form = Form::spans;
  Rule leaders[3];
  int32_t group = 0;  ///< As make_spec got it, if the form depends on that.
  Plan band;          ///< A plan with no table but `lengths`.
  Structure structure;
  MaskProgram rest;          ///< Intersected with the structure; may have no rule.
  TableGrid structure_grid;  ///< For the index maps.
  TableGrid grid;            ///< For the spans and cells.
  bool may_scatter = false;  ///< Whether neighbouring queries may have spans far apart.
  bool whole_cells = false;  ///< Whether `rest` is known to fill or miss every cell.
};

}  // namespace attention_grid
