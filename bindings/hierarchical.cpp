#include "attention_grid/hierarchical.h"

#include "module.h"
#include "op.h"

namespace attention_grid::python {
namespace {

constexpr const char* kOp = "hierarchical_attention";

HierarchicalInputs read_inputs(const Items& tensor_items, const Items& option_items) {
  Reader tensors(kOp, tensor_items);
  Reader options(kOp, option_items);
  return {tensors.tensor("q"),
          tensors.tensor("k"),
          tensors.tensor("v"),
          tensors.tensor("key_mask"),
          options.integer("block_size"),
          options.flag("causal"),
          options.optional_number("scale")};
}

HierarchicalOutputs read_outputs(const Items& items) {
  Reader results(kOp, items);
  return {results.tensor("out"), results.tensor("stats")};
}

void forward(const Items& tensors, const Items& options, const Items& results) {
  const HierarchicalInputs inputs = read_inputs(tensors, options);
  const HierarchicalOutputs outputs = read_outputs(results);
  launch(tensors, inputs.q.device,
         [&](const Context& context) { hierarchical_attention(inputs, outputs, context); });
}

void backward(const Items& tensors, const Items& options, const Items& results,
              const Items& upstream, const Items& gradient_items) {
  const HierarchicalInputs inputs = read_inputs(tensors, options);
  const HierarchicalOutputs outputs = read_outputs(results);
  Reader items(kOp, gradient_items);
  const HierarchicalGradients gradients = {Reader(kOp, upstream).tensor("grad_out"),
                                           items.tensor("grad_q"), items.tensor("grad_k"),
                                           items.tensor("grad_v")};
  launch(tensors, inputs.q.device, [&](const Context& context) {
    hierarchical_attention_backward(inputs, outputs, gradients, context);
  });
}

}  // namespace

void bind_hierarchical(nb::module_& module) {
  define(module, "hierarchical_attention", &forward);
  define(module, "hierarchical_attention_backward", &backward);
}

}  // namespace attention_grid::python
