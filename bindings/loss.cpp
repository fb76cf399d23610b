#include "attention_grid/loss.h"

#include "module.h"
#include "reader.h"
#include "torch.h"

namespace attention_grid::python {
namespace {

constexpr const char* kOp = "cross_entropy";

void forward(const nb::tuple& tensor_items, const nb::tuple& options,
             const nb::tuple& result_items) {
  Reader tensors(kOp, tensor_items);
  const CrossEntropy inputs{tensors.tensor("logits"), tensors.tensor("targets"),
                            tensors.tensor("weights"),
                            Reader(kOp, options).integer("ignore_index")};
  Reader outputs(kOp, result_items);
  const CrossEntropyResults results{outputs.tensor("losses"), outputs.tensor("gradient"),
                                    outputs.tensor("predictions")};
  launch(inputs.logits.device,
         [&](const Context& context) { cross_entropy(inputs, results, context); });
}

}  // namespace

void bind_loss(nb::module_& module) { module.def("cross_entropy", &forward); }

}  // namespace attention_grid::python
