#include "attention_grid/loss.h"

#include "module.h"
#include "op.h"

namespace attention_grid::python {
namespace {

constexpr const char* kOp = "cross_entropy";

void forward(const Items& tensor_items, const Items& options, const Items& result_items) {
  Reader tensors(kOp, tensor_items);
  const CrossEntropy inputs{tensors.tensor("logits"), tensors.tensor("targets"),
                            tensors.tensor("weights"),
                            Reader(kOp, options).integer("ignore_index")};
  Reader outputs(kOp, result_items);
  const CrossEntropyResults results{outputs.tensor("losses"), outputs.tensor("gradient"),
                                    outputs.tensor("predictions")};
  launch(tensor_items, inputs.logits.device,
         [&](const Context& context) { cross_entropy(inputs, results, context); });
}

void normalise(const Items& tensors, const Items& /*options*/, const Items& results) {
  const View logits = Reader("log_softmax", tensors).tensor("logits");
  const View out = Reader("log_softmax", results).tensor("out");
  launch(tensors, logits.device,
         [&](const Context& context) { log_softmax(logits, out, context); });
}

void normalise_backward(const Items& /*tensors*/, const Items& /*options*/, const Items& results,
                        const Items& upstream, const Items& gradients) {
  const View out = Reader("log_softmax", results).tensor("out");
  const View grad_out = Reader("log_softmax", upstream).tensor("grad_out");
  const View grad_logits = Reader("log_softmax", gradients).tensor("grad_logits");
  launch(results, out.device, [&](const Context& context) {
    log_softmax_backward(out, grad_out, grad_logits, context);
  });
}

}  // namespace

void bind_loss(nb::module_& module) {
  define(module, "cross_entropy", &forward);
  define(module, "log_softmax", &normalise);
  define(module, "log_softmax_backward", &normalise_backward);
  module.def("prepare_pages", &prepare_pages);
}

}  // namespace attention_grid::python
