// The primitives of policy.h on the caller's CPU threads.
#pragma once

#include <algorithm>

#include "backend/cpu/sort.h"
#include "core/call.h"
#include "core/policy.h"
#include "core/team.h"

namespace attention_grid::cpu {

class Policy {
 public:
  static constexpr bool kOnHost = true;

  explicit Policy(Call& call) : call_(call) {}

  template <class Body>
  void for_each(int64_t rows, int64_t columns, double cost, const Body& body) {
    const int64_t items = rows * columns;
    if (items == 0) return;
    const int workers = call_.workers_for(items, cost * static_cast<double>(items));
    const int64_t chunk = workers == 1 ? items : ceil_div(items, int64_t{workers} * 16);
    call_.for_each(workers, ceil_div(items, chunk), [&](int /*worker*/, int64_t task) {
      const int64_t end = std::min(items, (task + 1) * chunk);
      for (int64_t row = task * chunk / columns; row * columns < end; ++row) {
        const int64_t first = std::max<int64_t>(0, task * chunk - row * columns);
        const int64_t last = std::min(columns, end - row * columns);
        for (int64_t column = first; column < last; ++column) body(row, column);
      }
    });
  }

  template <class Body>
  void for_each_team(int64_t rows, int32_t /*columns*/, double cost, const Body& body) {
    for_each(1, rows, cost, [&](int64_t /*unused*/, int64_t row) { body(TeamOfOne{}, row); });
  }

  template <class Key>
  void sort(int64_t rows, int32_t columns, const Key& key, const Sorted& sorted) {
    const auto read = [](const void* state, int64_t row, int32_t first, const SortKeys& keys) {
      for (int32_t i = 0; i < keys.count; ++i) {
        const SortKey value = (*static_cast<const Key*>(state))(row, first + i);
        keys.tiers[i] = static_cast<uint8_t>(value.tier);
        keys.ids[i] = value.id;
      }
    };
    sort_rows({rows, columns, &key, read}, sorted, call_);
  }

 private:
  Call& call_;
};

}  // namespace attention_grid::cpu
