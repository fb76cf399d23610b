#include "attention_grid/hierarchical.h"

#include "ops/schemas/schema.h"
#include "problem/hierarchical/pyramid.h"

namespace attention_grid::schema {
namespace {

const Definition kHierarchical("hierarchical_attention", [](Op& op) {
  HierarchicalInputs in;
  HierarchicalOutputs out;
  HierarchicalGradients grad;
  const Input q = op.input("q", in.q, grad.q, 4);
  op.input("k", in.k, grad.k, 4);
  const Input v = op.input("v", in.v, grad.v, 4);
  op.input("key_mask", in.key_mask, 2, kOptional);
  op.option("block_size", in.block_size);
  op.option("causal", in.causal);
  op.option("scale", in.scale);
  const Size rows = in.causal ? q[2] : 2 * q[2] + hierarchical::kSpareRows;
  op.result("out", out.out, grad.out, q.like(v[3]));
  op.result("stats", out.stats, {q.accumulator(), {q[0], q[1], rows, in.causal ? 2 : 4}},
            kOptional);
  op.run([&](const Context& context) { hierarchical_attention(in, out, context); },
         [&](const Context& context) { hierarchical_attention_backward(in, out, grad, context); });
});

}  // namespace
}  // namespace attention_grid::schema
