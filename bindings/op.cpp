#include "op.h"

#include "core/huge_pages.h"

namespace attention_grid::python {
namespace {

// Never destroyed: XLA's threads may still run an op while the process exits.
Definitions& table() {
  static auto* table = new Definitions;
  return *table;
}

}  // namespace

void prepare_pages(const nb::tuple& results) {
  for (const nb::handle result : results) {
    if (result.is_none()) continue;
    const dlpack::Tensor tensor = describe(result);
    if (tensor.device.device_type != dlpack::kCpu) return;
    std::size_t bytes = tensor.dtype.bits / 8;
    for (int axis = 0; axis < tensor.ndim; ++axis) bytes *= tensor.shape[axis];
    prefer_huge_pages(static_cast<char*>(tensor.data) + tensor.byte_offset, bytes);
  }
}

void define(nb::module_& module, const char* name, Forward forward) {
  table()[name] = forward;
  module.def(name,
             [=](const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& results) {
               prepare_pages(results);
               forward(tensors, options, results);
             });
}

void define(nb::module_& module, const char* name, Backward backward) {
  table()[name] = backward;
  module.def(name, [=](const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& results,
                       const nb::tuple& upstream, const nb::tuple& gradients) {
    prepare_pages(gradients);
    backward(tensors, options, results, upstream, gradients);
  });
}

const Definitions& definitions() { return table(); }

}  // namespace attention_grid::python
