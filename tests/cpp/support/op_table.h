// Every public function with valid arguments of any size, for the tests that all must pass.
#pragma once

#include <functional>
#include <ostream>
#include <vector>

#include "support/arguments.h"

namespace attention_grid::test {

using BoundCall = std::function<void(const Context&)>;

struct TableOp {
  const char* name;
  std::function<BoundCall(Arguments&)> bind;
};

inline std::ostream& operator<<(std::ostream& stream, const TableOp& op) {
  return stream << op.name;
}

const std::vector<TableOp>& op_table();

}  // namespace attention_grid::test
