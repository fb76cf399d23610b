#include "attention_grid/attention.h"

#include "attention_grid/accumulate.h"
#include "module.h"
#include "op.h"
#include "pattern.h"

namespace attention_grid::python {
namespace {

constexpr const char* kOp = "attention";
constexpr const char* kWeights = "attention_weights";

AttentionInputs read_inputs(Reader tensors, Reader options) {
  AttentionInputs inputs;
  inputs.q = tensors.tensor("q");
  inputs.k = tensors.tensor("k");
  inputs.v = tensors.tensor("v");
  inputs.bias = tensors.tensor("bias");
  inputs.relative_bias = tensors.tensor("relative_bias");
  inputs.sinks = tensors.tensor("sinks");
  inputs.mask = tensors.tensor("mask");
  inputs.kv_lengths = tensors.tensor("kv_lengths");
  inputs.alibi_slopes = tensors.tensor("alibi_slopes");
  inputs.seed = tensors.tensor("seed");
  inputs.pattern = read_pattern(tensors, options);
  inputs.causal = options.flag("causal");
  inputs.top_left = options.flag("top_left");
  inputs.scale = options.optional_number("scale");
  inputs.softcap = options.optional_number("softcap");
  inputs.dropout = options.number("dropout");
  return inputs;
}

AttentionOutputs read_outputs(Reader results) {
  return {results.tensor("out"), results.tensor("lse"), results.tensor("stats")};
}

AttentionGradients read_gradients(Reader upstream, Reader gradients) {
  return {.out = upstream.tensor("the gradient of out"),
          .lse = upstream.tensor("the gradient of lse"),
          .q = gradients.tensor("the gradient of q"),
          .k = gradients.tensor("the gradient of k"),
          .v = gradients.tensor("the gradient of v"),
          .bias = gradients.tensor("the gradient of bias"),
          .relative_bias = gradients.tensor("the gradient of relative_bias"),
          .sinks = gradients.tensor("the gradient of sinks")};
}

void forward(const Items& tensors, const Items& options, const Items& results) {
  const AttentionInputs inputs = read_inputs({kOp, tensors}, {kOp, options});
  const AttentionOutputs outputs = read_outputs({kOp, results});
  launch(tensors, inputs.q.device,
         [&](const Context& context) { attention(inputs, outputs, context); });
}

void backward(const Items& tensors, const Items& options, const Items& results,
              const Items& upstream, const Items& gradients) {
  const AttentionInputs inputs = read_inputs({kOp, tensors}, {kOp, options});
  const AttentionOutputs outputs = read_outputs({kOp, results});
  const AttentionGradients views = read_gradients({kOp, upstream}, {kOp, gradients});
  launch(tensors, inputs.q.device,
         [&](const Context& context) { attention_backward(inputs, outputs, views, context); });
}

void accumulate(const nb::tuple& tensors, const nb::tuple& options, const nb::tuple& results,
                bool first) {
  const AttentionInputs inputs = read_inputs({kOp, tensors}, {kOp, options});
  const AttentionOutputs running = read_outputs({kOp, results});
  launch(tensors, inputs.q.device,
         [&](const Context& context) { attention_accumulate(inputs, running, first, context); });
}

void accumulate_backward(const nb::tuple& tensors, const nb::tuple& options,
                         const nb::tuple& results, const nb::tuple& upstream,
                         const nb::tuple& gradients, bool first) {
  const AttentionInputs inputs = read_inputs({kOp, tensors}, {kOp, options});
  const AttentionOutputs outputs = read_outputs({kOp, results});
  const AttentionGradients sums = read_gradients({kOp, upstream}, {kOp, gradients});
  launch(tensors, inputs.q.device, [&](const Context& context) {
    attention_accumulate_backward(inputs, outputs, sums, first, context);
  });
}

void weights(const Items& tensors, const Items& options, const Items& results) {
  const AttentionInputs inputs = read_inputs({kWeights, tensors}, {kWeights, options});
  const View out = Reader(kWeights, results).tensor("weights");
  launch(tensors, inputs.q.device,
         [&](const Context& context) { attention_weights(inputs, out, context); });
}

void weights_backward(const Items& tensors, const Items& options, const Items& results,
                      const Items& upstream, const Items& gradients) {
  const AttentionInputs inputs = read_inputs({kWeights, tensors}, {kWeights, options});
  const View saved = Reader(kWeights, results).tensor("weights");
  const AttentionGradients views = read_gradients({kWeights, upstream}, {kWeights, gradients});
  launch(tensors, inputs.q.device, [&](const Context& context) {
    attention_weights_backward(inputs, saved, views, context);
  });
}

}  // namespace

void bind_attention(nb::module_& module) {
  define(module, "attention", &forward);
  define(module, "attention_backward", &backward);
  module.def("attention_accumulate", &accumulate);
  module.def("attention_accumulate_backward", &accumulate_backward);
  define(module, "attention_weights", &weights);
  define(module, "attention_weights_backward", &weights_backward);
}

}  // namespace attention_grid::python
