#include "attention_grid/landmark.h"

#include "module.h"
#include "op.h"

namespace attention_grid::python {
namespace {

constexpr const char* kOp = "landmark_attention";

LandmarkInputs read_inputs(Reader tensors, Reader options) {
  LandmarkInputs inputs;
  inputs.q = tensors.tensor("q");
  inputs.k = tensors.tensor("k");
  inputs.v = tensors.tensor("v");
  inputs.is_mem = tensors.tensor("is_mem");
  inputs.key_mask = tensors.tensor("key_mask");
  inputs.scale = options.optional_number("sm_scale");
  inputs.block_size = options.integer("block_size");
  if (options.flag("retrieves")) inputs.top_k = options.integer("top_k");
  return inputs;
}

LandmarkOutputs read_outputs(Reader results) {
  return {results.tensor("out"), results.tensor("stats")};
}

void forward(const Items& tensors, const Items& options, const Items& results) {
  const LandmarkInputs inputs = read_inputs({kOp, tensors}, {kOp, options});
  const LandmarkOutputs outputs = read_outputs({kOp, results});
  launch(tensors, inputs.q.device,
         [&](const Context& context) { landmark_attention(inputs, outputs, context); });
}

void backward(const Items& tensors, const Items& options, const Items& results,
              const Items& upstream, const Items& gradients) {
  const LandmarkInputs inputs = read_inputs({kOp, tensors}, {kOp, options});
  const LandmarkOutputs outputs = read_outputs({kOp, results});
  Reader reader(kOp, gradients);
  const LandmarkGradients views = {
      Reader(kOp, upstream).tensor("the gradient of out"), reader.tensor("the gradient of q"),
      reader.tensor("the gradient of k"), reader.tensor("the gradient of v")};
  launch(tensors, inputs.q.device, [&](const Context& context) {
    landmark_attention_backward(inputs, outputs, views, context);
  });
}

}  // namespace

void bind_landmark(nb::module_& module) {
  define(module, "landmark_attention", &forward);
  define(module, "landmark_attention_backward", &backward);
}

}  // namespace attention_grid::python
