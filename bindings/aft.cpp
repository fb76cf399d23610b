#include "attention_grid/aft.h"

#include "module.h"
#include "op.h"

namespace attention_grid::python {
namespace {

constexpr const char* kOp = "aft";

AftInputs read_inputs(Reader tensors, Reader options) {
  return {.q = tensors.tensor("q"),
          .k = tensors.tensor("k"),
          .v = tensors.tensor("v"),
          .bias = tensors.tensor("bias"),
          .band = tensors.tensor("band"),
          .kernel = tensors.tensor("kernel"),
          .key_mask = tensors.tensor("key_mask"),
          .causal = options.flag("causal"),
          .image_width = options.integer("image_width")};
}

AftOutputs read_outputs(Reader results) { return {results.tensor("out"), results.tensor("stats")}; }

AftGradients read_gradients(Reader upstream, Reader gradients) {
  AftGradients views = {.out = upstream.tensor("the gradient of out"),
                        .q = gradients.tensor("the gradient of q"),
                        .k = gradients.tensor("the gradient of k"),
                        .v = gradients.tensor("the gradient of v"),
                        .weights = {}};
  while (!views.weights && gradients.remaining() > 0) {
    views.weights = gradients.tensor("the gradient of the weights");
  }
  return views;
}

void forward(const Items& tensors, const Items& options, const Items& results) {
  const AftInputs inputs = read_inputs({kOp, tensors}, {kOp, options});
  const AftOutputs outputs = read_outputs({kOp, results});
  launch(tensors, inputs.q.device, [&](const Context& context) { aft(inputs, outputs, context); });
}

void backward(const Items& tensors, const Items& options, const Items& results,
              const Items& upstream, const Items& gradients) {
  const AftInputs inputs = read_inputs({kOp, tensors}, {kOp, options});
  const AftOutputs outputs = read_outputs({kOp, results});
  const AftGradients views = read_gradients({kOp, upstream}, {kOp, gradients});
  launch(tensors, inputs.q.device,
         [&](const Context& context) { aft_backward(inputs, outputs, views, context); });
}

void decode(const Items& arguments, const Items& /*options*/, const Items& outputs) {
  Reader tensors("aft_decode", arguments);
  Reader results("aft_decode", outputs);
  AftInputs inputs;
  inputs.q = tensors.tensor("q");
  inputs.k = tensors.tensor("k");
  inputs.v = tensors.tensor("v");
  const View state = tensors.tensor("state");
  inputs.band = tensors.tensor("band");
  inputs.key_mask = tensors.tensor("key_mask");
  inputs.causal = true;
  const View out = results.tensor("out");
  const View next = results.tensor("next_state");
  launch(arguments, inputs.q.device,
         [&](const Context& context) { aft_decode(inputs, state, out, next, context); });
}

void refuse_gradient(const nb::args& /*arguments*/) {
  PyErr_SetString(PyExc_NotImplementedError, "aft_decode: has no gradient; train with aft");
  throw nb::python_error();
}

}  // namespace

void bind_aft(nb::module_& module) {
  define(module, "aft", &forward);
  define(module, "aft_backward", &backward);
  define(module, "aft_decode", &decode);
  module.def("aft_decode_backward", &refuse_gradient);
}

}  // namespace attention_grid::python
