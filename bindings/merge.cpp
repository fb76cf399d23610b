#include "attention_grid/merge.h"

#include "module.h"
#include "reader.h"
#include "torch.h"

namespace attention_grid::python {
namespace {

// The tensors alternate between an output and its log-sum-exp.
std::vector<AttentionPart> read_parts(const nb::tuple& tensors) {
  Reader reader("merge_attention", tensors);
  std::vector<AttentionPart> parts;
  while (reader.remaining() > 0) parts.push_back({reader.tensor("outputs"), reader.tensor("lses")});
  return parts;
}

void forward(const nb::tuple& tensors, const nb::tuple& /*options*/, const nb::tuple& results) {
  const std::vector<AttentionPart> parts = read_parts(tensors);
  const AttentionPart merged = read_parts(results).at(0);
  launch(merged.out.device,
         [&](const Context& context) { merge_attention(parts, merged, context); });
}

void backward(const nb::tuple& tensors, const nb::tuple& /*options*/, const nb::tuple& /*results*/,
              const nb::tuple& upstream, const nb::tuple& gradients) {
  const std::vector<AttentionPart> parts = read_parts(tensors);
  const AttentionPart merged_gradient = read_parts(upstream).at(0);
  const std::vector<AttentionPart> part_gradients = read_parts(gradients);
  launch(merged_gradient.out.device, [&](const Context& context) {
    merge_attention_backward(parts, merged_gradient, part_gradients, context);
  });
}

}  // namespace

void bind_merge(nb::module_& module) {
  module.def("merge_attention", &forward);
  module.def("merge_attention_backward", &backward);
}

}  // namespace attention_grid::python
