// The primitives of core/policy.h on a CUDA stream.
#pragma once

#include "backend/cuda/runtime.h"
#include "backend/cuda/sort.h"
#include "backend/cuda/team.h"
#include "core/policy.h"

namespace attention_grid::cuda {

template <class Key>
struct ListKey {
  SortEntry* entries;
  int32_t columns;
  Key key;

  AG_DEVICE void operator()(int64_t index) const {
    int64_t row = index;
    const int32_t column = take_axis(row, columns);
    const SortKey value = key(row, column);
    entries[index] = {value.id, value.tier, column};
  }
};

class Policy {
 public:
  static constexpr bool kOnHost = false;

  explicit Policy(Call& call) : call_(call), guard_(call.device()) {}

  template <class Body>
  void for_each(int64_t rows, int64_t columns, double /*cost*/, const Body& body) {
    for_each_cell(rows, columns, call_, body);
  }

  template <class Body>
  void for_each_team(int64_t rows, int32_t columns, double /*cost*/, const Body& body) {
    cuda::for_each_team(rows, columns, call_, body);
  }

  template <class Key>
  void sort(int64_t rows, int32_t columns, const Key& key, const Sorted& sorted) {
    const Call::Scope scope(call_);
    auto* entries = call_.allocate<SortEntry>(rows * columns);
    cuda::for_each(rows * columns, call_, ListKey<Key>{entries, columns, key});
    sort_rows(entries, rows, columns, sorted, call_);
  }

 private:
  Call& call_;
  DeviceGuard guard_;
};

}  // namespace attention_grid::cuda
