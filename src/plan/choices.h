// Arranges the indices of `selected`, so that a cell finds its own without reading them all.
#pragma once

#include "core/scratch.h"
#include "plan/groups.h"

namespace attention_grid {

struct ChoiceOrder {
  Rule rule;
  Extents extents;

  AG_INLINE SortKey operator()(int64_t row, int32_t column) const {
    const RowIndex at(extents, row);
    return {0, clamped<int64_t>(rule.first.integer(at.b, at.h, at.i, column), -1, rule.keys)};
  }
};

/// Sets the bit of each key that a row has selected.
struct MarkChoices {
  Rule rule;
  Extents extents;  ///< Of the words.
  uint64_t* words;

  AG_INLINE void operator()(int64_t /*unused*/, int64_t row) const {
    const RowIndex at(extents, row);
    uint64_t* own = words + row * extents.columns;
    for (int64_t i = 0, count = extents.columns; i < count; ++i) own[i] = 0;
    const Strided indices = rule.first;
    const auto keys = static_cast<uint64_t>(rule.keys);
    for (int32_t i = 0, count = rule.numbers[1]; i < count; ++i) {
      const auto key = static_cast<uint64_t>(indices.integer(at.b, at.h, at.i, i));
      if (key < keys) own[key / 64] |= uint64_t{1} << key % 64;
    }
  }
};

/// A row becomes a bit for each key where that is no larger than the row, and is sorted otherwise.
template <class Policy>
void arrange_choices(PlanSpec& spec, Call& call) {
  for (int i = 0; i < spec.rest.rule_count; ++i) {
    Rule& rule = spec.rest.rules[i];
    const int32_t choices = rule.numbers[1];
    if (rule.kind != Rule::Kind::selected || choices == 0) continue;
    const int32_t words = ceil_div(rule.keys, 64) + 1;
    const bool marks = rule.numbers[0] == 1 && words <= choices;
    const Extents extents{rule.first.batch == 0 ? 1 : spec.grid.batch,
                          rule.first.head == 0 ? 1 : spec.grid.heads, spec.band.queries,
                          marks ? words : choices};
    const int64_t rows = extents.row_count();
    if (marks) {
      auto* bits = call.allocate<uint64_t>(rows * words);
      Policy(call).for_each(1, rows, 20.0 * choices, MarkChoices{rule, extents, bits});
      rule.first = row_major(bits, DType::i64, extents);
    } else {
      const Sorted sorted = allocate_sorted(rows, choices, true, call);
      Policy(call).sort(rows, choices, ChoiceOrder{rule, extents}, sorted);
      rule.first = row_major(sorted.ids, DType::i64, extents);
    }
    rule.numbers[2] = marks ? Rule::kMarked : Rule::kRising;
  }
}

}  // namespace attention_grid
