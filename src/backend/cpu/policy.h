// The primitives of policy.h on the caller's CPU threads.
#pragma once

#include <algorithm>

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
    const int workers = call_.workers_for(rows, 200.0 * static_cast<double>(rows * columns));
    const Call::Scope scope(call_);
    const int64_t room = int64_t{workers} * columns;
    const RowKeys scratch{call_.allocate<uint8_t>(room), call_.allocate<int64_t>(room),
                          call_.allocate<int32_t>(room)};
    call_.for_each(workers, rows, [&](int worker, int64_t row) {
      const int64_t own = int64_t{worker} * columns;
      const RowKeys keys{scratch.tiers + own, scratch.ids + own, scratch.spare + own};
      for (int32_t column = 0; column < columns; ++column) {
        const SortKey value = key(row, column);
        keys.tiers[column] = static_cast<uint8_t>(value.tier);
        keys.ids[column] = value.id;
      }
      sort_row(
          keys, columns,
          {sorted.columns + row * columns,
           sorted.ids != nullptr ? sorted.ids + row * columns : nullptr, sorted.summaries + row});
    });
  }

 private:
  struct RowKeys {
    uint8_t* tiers;
    int64_t* ids;
    int32_t* spare;
  };

  static void sort_row(const RowKeys& keys, int32_t count, const Sorted& sorted);

  Call& call_;
};

}  // namespace attention_grid::cpu
