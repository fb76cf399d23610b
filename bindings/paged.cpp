#include "attention_grid/paged.h"

#include "module.h"
#include "pattern.h"
#include "torch.h"

namespace attention_grid::python {
namespace {

constexpr const char* kOp = "paged_attention";

void forward(const nb::tuple& tensor_items, const nb::tuple& option_items,
             const nb::tuple& result_items) {
  Reader tensors(kOp, tensor_items);
  Reader options(kOp, option_items);
  Reader results(kOp, result_items);
  AttentionInputs inputs;
  inputs.q = tensors.tensor("q");
  inputs.k = tensors.tensor("k_pages");
  inputs.v = tensors.tensor("v_pages");
  const Paging paging{tensors.tensor("page_table"), tensors.tensor("new_k"),
                      tensors.tensor("new_v"), tensors.tensor("new_lengths")};
  inputs.kv_lengths = tensors.tensor("kv_lengths");
  inputs.alibi_slopes = tensors.tensor("alibi_slopes");
  inputs.sinks = tensors.tensor("sinks");
  inputs.pattern = read_pattern(tensors, options);
  inputs.causal = options.flag("causal");
  inputs.scale = options.optional_number("scale");
  inputs.softcap = options.optional_number("softcap");
  const AttentionOutputs outputs{results.tensor("out"), results.tensor("lse"), {}};
  launch(inputs.q.device,
         [&](const Context& context) { paged_attention(inputs, paging, outputs, context); });
}

}  // namespace

void bind_paged(nb::module_& module) { module.def("paged_attention", &forward); }

}  // namespace attention_grid::python
