#include "attention_grid/linear.h"

#include "ops/schemas/schema.h"

namespace attention_grid::schema {
namespace {

constexpr unsigned kGates = kOptional | kWidened;

const Definition kLinear("linear_attention", [](Op& op) {
  LinearInputs in;
  RecurrentOutputs out, upstream;
  LinearGradients grad;
  const Input q = op.input("q", in.q, grad.q, 4);
  op.input("k", in.k, grad.k, 4);
  const Input v = op.input("v", in.v, grad.v, 4);
  // An input has one rank at which it has a batch axis, so each kind of decay is an input.
  View by_channel, grad_by_channel;
  op.input("decay", in.decay, grad.decay, 3, kGates);
  op.input("channel_decay", by_channel, grad_by_channel, 4, kGates);
  if (by_channel) in.decay = by_channel, grad.decay = grad_by_channel;
  op.input("beta", in.beta, grad.beta, 3, kGates);
  op.input("state", in.state, grad.state, 4, kGates);
  op.input("key_mask", in.key_mask, 2, kOptional);
  const Input offsets = op.input("offsets", in.offsets, 0, kOptional);
  op.option("scale", in.scale);
  op.option("normalize_qk", in.normalize_qk);
  const Size sequences = in.offsets ? q[0] * (offsets[0] - 1) : q[0];
  op.result("out", out.out, upstream.out, v.like(), kUnsaved);
  op.result("next_state", out.state, upstream.state,
            {q.accumulator(), {sequences, v[1], q[3], v[3]}}, kOptional | kUnsaved);
  op.run([&](const Context& context) { linear_attention(in, out, context); },
         [&](const Context& context) { linear_attention_backward(in, upstream, grad, context); });
});

const Definition kConvolution("causal_conv1d", [](Op& op) {
  ConvolutionInputs in;
  RecurrentOutputs out, upstream;
  ConvolutionGradients grad;
  const Input x = op.input("x", in.x, grad.x, 3);
  const Input weight = op.input("weight", in.weight, grad.weight, 0, kWidened);
  op.input("bias", in.bias, grad.bias, 0, kGates);
  op.input("state", in.state, grad.state, 3, kOptional);
  op.input("key_mask", in.key_mask, 2, kOptional);
  const Input offsets = op.input("offsets", in.offsets, 0, kOptional);
  op.option("silu", in.silu);
  const Size sequences = in.offsets ? x[0] * (offsets[0] - 1) : x[0];
  op.result("out", out.out, upstream.out, x.like(), kUnsaved);
  op.result("next_state", out.state, upstream.state, {x.dtype(), {sequences, weight[1] - 1, x[2]}},
            kOptional | kUnsaved);
  op.run([&](const Context& context) { causal_conv1d(in, out, context); },
         [&](const Context& context) { causal_conv1d_backward(in, upstream, grad, context); });
});

}  // namespace
}  // namespace attention_grid::schema
