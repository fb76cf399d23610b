#include "attention_grid/rotary.h"

#include "module.h"
#include "reader.h"
#include "torch.h"

namespace attention_grid::python {
namespace {

constexpr const char* kOp = "rotary_embedding";

Rotary read_rotary(Reader& tensors, const nb::tuple& option_items) {
  Reader options(kOp, option_items);
  return {tensors.tensor("positions"), options.integer("positions"), options.integer("rotary_dim"),
          options.number("base"), options.flag("interleaved")};
}

void forward(const nb::tuple& tensor_items, const nb::tuple& options, const nb::tuple& results) {
  Reader tensors(kOp, tensor_items);
  const View x = tensors.tensor("x");
  const Rotary rotary = read_rotary(tensors, options);
  const View out = Reader(kOp, results).tensor("out");
  launch(x.device, [&](const Context& context) { rotary_embedding(rotary, x, out, context); });
}

void backward(const nb::tuple& tensor_items, const nb::tuple& options, const nb::tuple& /*results*/,
              const nb::tuple& upstream, const nb::tuple& gradients) {
  Reader tensors(kOp, tensor_items);
  const Device device = tensors.tensor("x").device;
  const Rotary rotary = read_rotary(tensors, options);
  const View grad_out = Reader(kOp, upstream).tensor("grad_out");
  const View grad_x = Reader(kOp, gradients).tensor("grad_x");
  launch(device, [&](const Context& context) {
    rotary_embedding_backward(rotary, grad_out, grad_x, context);
  });
}

}  // namespace

void bind_rotary(nb::module_& module) {
  module.def("rotary_embedding", &forward);
  module.def("rotary_embedding_backward", &backward);
}

}  // namespace attention_grid::python
