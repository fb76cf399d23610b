#include "attention_grid/rotary.h"

#include "module.h"
#include "op.h"

namespace attention_grid::python {
namespace {

constexpr const char* kOp = "rotary_embedding";

Rotary read_rotary(Reader& tensors, const Items& option_items) {
  Reader options(kOp, option_items);
  return {tensors.tensor("positions"), options.integer("positions"), options.integer("rotary_dim"),
          options.number("base"), options.flag("interleaved")};
}

void forward(const Items& tensor_items, const Items& options, const Items& results) {
  Reader tensors(kOp, tensor_items);
  const View x = tensors.tensor("x");
  const Rotary rotary = read_rotary(tensors, options);
  const View out = Reader(kOp, results).tensor("out");
  launch(tensor_items, x.device,
         [&](const Context& context) { rotary_embedding(rotary, x, out, context); });
}

void backward(const Items& tensor_items, const Items& options, const Items& /*results*/,
              const Items& upstream, const Items& gradients) {
  Reader tensors(kOp, tensor_items);
  const Device device = tensors.tensor("x").device;
  const Rotary rotary = read_rotary(tensors, options);
  const View grad_out = Reader(kOp, upstream).tensor("grad_out");
  const View grad_x = Reader(kOp, gradients).tensor("grad_x");
  launch(tensor_items, device, [&](const Context& context) {
    rotary_embedding_backward(rotary, grad_out, grad_x, context);
  });
}

}  // namespace

void bind_rotary(nb::module_& module) {
  define(module, "rotary_embedding", &forward);
  define(module, "rotary_embedding_backward", &backward);
}

}  // namespace attention_grid::python
