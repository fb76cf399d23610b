#include "attention_grid/aft.h"

#include "ops/schemas/schema.h"
#include "problem/aft/problem.h"

namespace attention_grid::schema {
namespace {

constexpr unsigned kWeights = kOptional | kWidened;

const Definition kAft("aft", [](Op& op) {
  AftInputs in;
  AftOutputs out;
  AftGradients grad;
  const Input q = op.input("q", in.q, grad.q, 3);
  op.input("k", in.k, grad.k, 3);
  op.input("v", in.v, grad.v, 3);
  op.input("bias", in.bias, grad.weights, 3, kWeights);
  op.input("band", in.band, grad.weights, 3, kWeights);
  op.input("kernel", in.kernel, grad.weights, 0, kWeights);
  op.input("key_mask", in.key_mask, 2, kOptional);
  op.option("causal", in.causal);
  op.size_option("image_width", in.image_width);
  const bool uniform = !in.bias && !in.band && !in.kernel && !in.causal;
  op.result("out", out.out, grad.out, q.like());
  op.result("stats", out.stats, {q.accumulator(), {q[0], 2, uniform ? 1 : q[1], q[2]}}, kOptional);
  op.run([&](const Context& context) { aft(in, out, context); },
         [&](const Context& context) { aft_backward(in, out, grad, context); });
});

// It has no backward function, but may run where gradients are recorded and never asked for.
const Definition kDecode("aft_decode", [](Op& op) {
  AftInputs in;
  in.causal = true;
  View state, out, next, unused;
  const Input q = op.input("q", in.q, unused, 3);
  op.input("k", in.k, unused, 3);
  op.input("v", in.v, unused, 3);
  op.input("state", state, unused, 3, kOptional);
  const Input band = op.input("band", in.band, unused, 3, kWeights);
  op.input("key_mask", in.key_mask, 2, kOptional);
  const Size recent = in.band ? band[-1] - 1 : 0;
  const Size rows = recent + AftStates::kSumRows + AftStates::kRestRows;
  op.result("out", out, unused, q.like());
  op.result("next_state", next, {q.accumulator(), {q[0], rows, q[2]}});
  op.run([&](const Context& context) { aft_decode(in, state, out, next, context); });
});

}  // namespace
}  // namespace attention_grid::schema
