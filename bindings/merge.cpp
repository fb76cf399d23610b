#include "attention_grid/merge.h"

#include "module.h"
#include "op.h"

namespace attention_grid::python {
namespace {

// The tensors alternate between an output and its log-sum-exp.
std::vector<AttentionPart> read_parts(const Items& tensors) {
  Reader reader("merge_attention", tensors);
  std::vector<AttentionPart> parts;
  while (reader.remaining() > 0) parts.push_back({reader.tensor("outputs"), reader.tensor("lses")});
  return parts;
}

void forward(const Items& tensors, const Items& /*options*/, const Items& results) {
  const std::vector<AttentionPart> parts = read_parts(tensors);
  const AttentionPart merged = read_parts(results).at(0);
  launch(tensors, merged.out.device,
         [&](const Context& context) { merge_attention(parts, merged, context); });
}

void backward(const Items& tensors, const Items& /*options*/, const Items& /*results*/,
              const Items& upstream, const Items& gradients) {
  const std::vector<AttentionPart> parts = read_parts(tensors);
  const AttentionPart merged_gradient = read_parts(upstream).at(0);
  const std::vector<AttentionPart> part_gradients = read_parts(gradients);
  launch(tensors, merged_gradient.out.device, [&](const Context& context) {
    merge_attention_backward(parts, merged_gradient, part_gradients, context);
  });
}

}  // namespace

void bind_merge(nb::module_& module) {
  define(module, "merge_attention", &forward);
  define(module, "merge_attention_backward", &backward);
}

}  // namespace attention_grid::python
