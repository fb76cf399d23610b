#include "attention_grid/merge.h"

#include "attention_grid/tangent.h"
#include "ops/schemas/schema.h"

namespace attention_grid::schema {
namespace {

std::vector<AttentionPart> in_pairs(const std::vector<View>& views) {
  std::vector<AttentionPart> parts((views.size() + 1) / 2);
  for (std::size_t i = 0; i < views.size(); ++i) {
    (i % 2 == 0 ? parts[i / 2].out : parts[i / 2].lse) = views[i];
  }
  return parts;
}

std::vector<AttentionPart> directions(const Op& op) {
  std::vector<View> all;
  for (const std::vector<View>& d : op.directions()) all.insert(all.end(), d.begin(), d.end());
  return in_pairs(all);
}

// The inputs alternate between an output and its log-sum-exp.
const Definition kMerge("merge_attention", [](Op& op) {
  std::vector<View> parts(2), gradients(2);
  AttentionPart merged, upstream;
  const Input out = op.input("outputs", parts[0], gradients[0], 4);
  const Input lse = op.input("lses", parts[1], gradients[1], 3);
  op.more("each of outputs and lses", parts, gradients);
  op.result("out", merged.out, upstream.out, out.like(), kUnsaved);
  op.result("lse", merged.lse, upstream.lse, lse.like(), kOptional | kUnsaved);
  op.run([&](const Context& context) { merge_attention(in_pairs(parts), merged, context); },
         [&](const Context& context) {
           merge_attention_backward(in_pairs(parts), upstream, in_pairs(gradients), context);
         },
         [&](const Context& context) {
           merge_attention_tangent(in_pairs(parts), directions(op), upstream, context);
         },
         [&](const Context& context) {
           merge_attention_backward_tangent(in_pairs(parts), directions(op), upstream,
                                            in_pairs(gradients), context);
         });
});

}  // namespace
}  // namespace attention_grid::schema
