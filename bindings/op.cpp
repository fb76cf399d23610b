#include "op.h"

namespace attention_grid::python {
namespace {

// Never destroyed: XLA's threads may still run an op while the process exits.
Definitions& table() {
  static auto* table = new Definitions;
  return *table;
}

}  // namespace

void define(nb::module_& module, const char* name, Forward forward) {
  table()[name] = forward;
  module.def(name, [=](const nb::tuple& tensors, const nb::tuple& options,
                       const nb::tuple& results) { forward(tensors, options, results); });
}

void define(nb::module_& module, const char* name, Backward backward) {
  table()[name] = backward;
  module.def(name, [=](const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& results,
                       const nb::tuple& upstream, const nb::tuple& gradients) {
    backward(tensors, options, results, upstream, gradients);
  });
}

const Definitions& definitions() { return table(); }

}  // namespace attention_grid::python
