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

Rotary read_tables(Reader& tensors, const Items& option_items) {
  Reader options(kOp, option_items);
  Rotary rotary;
  rotary.positions = tensors.tensor("positions");
  rotary.cosines = tensors.tensor("cosines");
  rotary.sines = tensors.tensor("sines");
  rotary.offset = options.integer("positions");
  rotary.interleaved = options.flag("interleaved");
  return rotary;
}

template <auto kRead>
void forward(const Items& tensor_items, const Items& options, const Items& results) {
  Reader tensors(kOp, tensor_items);
  const View x = tensors.tensor("x");
  const Rotary rotary = kRead(tensors, options);
  const View out = Reader(kOp, results).tensor("out");
  launch(tensor_items, x.device,
         [&](const Context& context) { rotary_embedding(rotary, x, out, context); });
}

template <auto kRead>
void backward(const Items& tensor_items, const Items& options, const Items& /*results*/,
              const Items& upstream, const Items& gradients) {
  Reader tensors(kOp, tensor_items);
  const Device device = tensors.tensor("x").device;
  const Rotary rotary = kRead(tensors, options);
  const View grad_out = Reader(kOp, upstream).tensor("grad_out");
  const View grad_x = Reader(kOp, gradients).tensor("grad_x");
  launch(tensor_items, device, [&](const Context& context) {
    rotary_embedding_backward(rotary, grad_out, grad_x, context);
  });
}

}  // namespace

void bind_rotary(nb::module_& module) {
  define(module, "rotary_embedding", &forward<read_rotary>);
  define(module, "rotary_embedding_backward", &backward<read_rotary>);
  define(module, "rotary_by_tables", &forward<read_tables>);
  define(module, "rotary_by_tables_backward", &backward<read_tables>);
}

}  // namespace attention_grid::python
