#include "attention_grid/landmark.h"

#include "ops/schemas/schema.h"

namespace attention_grid::schema {
namespace {

const Definition kLandmark("landmark_attention", [](Op& op) {
  LandmarkInputs in;
  LandmarkOutputs out;
  LandmarkGradients grad;
  const Input q = op.input("q", in.q, grad.q, 4);
  op.input("k", in.k, grad.k, 4);
  const Input v = op.input("v", in.v, grad.v, 4);
  op.input("is_mem", in.is_mem, 2, kOptional);
  op.input("key_mask", in.key_mask, 2, kOptional);
  op.option("scale", in.scale);
  op.option("block_size", in.block_size);
  op.option("top_k", in.top_k);
  op.result("out", out.out, grad.out, q.like(v[3]));
  op.result("stats", out.stats, {q.accumulator(), {q[0], q[1], q[2], 2}}, kOptional);
  op.run([&](const Context& context) { landmark_attention(in, out, context); },
         [&](const Context& context) { landmark_attention_backward(in, out, grad, context); });
});

}  // namespace
}  // namespace attention_grid::schema
