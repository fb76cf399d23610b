// Ops that are bound once and serve both frameworks: PyTorch calls them through the module, and XLA
// through the handlers in xla/.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>

#include "reader.h"
#include "torch.h"

namespace attention_grid::python {

using Forward = void (*)(const Items& tensors, const Items& options, const Items& results);
using Backward = void (*)(const Items& tensors, const Items& options, const Items& results,
                          const Items& upstream, const Items& gradients);

void define(nb::module_& module, const char* name, Forward forward);
void define(nb::module_& module, const char* name, Backward backward);

/// It changes only while the module is imported.
using Definitions = std::map<std::string, std::variant<Forward, Backward>, std::less<>>;
const Definitions& definitions();

/// Calls `op(context)` with the resources of the framework that `items` come from.
template <class Op>
void launch(const Items& items, Device device, const Op& op) {
  if (items.context != nullptr) return op(*items.context);
  const std::int64_t insertions = shared_plans().insertions();
  launch(device, op);
  if (shared_plans().insertions() != insertions) tie_plans_to(nb::borrow<nb::tuple>(items.objects));
}

/// For tensors, or None, that the Python side has just allocated to be filled.
void prepare_pages(const nb::tuple& results);

}  // namespace attention_grid::python
