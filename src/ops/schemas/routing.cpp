#include "attention_grid/routing.h"

#include "ops/schemas/schema.h"

namespace attention_grid::schema {
namespace {

Input describe(Op& op, SoftTopK& in, View& grad_scores) {
  const Input scores = op.input("scores", in.scores, grad_scores, 2);
  op.input("mask", in.mask, 2, kOptional);
  op.option("k", in.k);
  op.option("epsilon", in.epsilon);
  return scores;
}

const Definition kSoftTopK("soft_top_k", [](Op& op) {
  SoftTopK in;
  View weights, grad_weights, grad_scores;
  op.result("weights", weights, grad_weights, describe(op, in, grad_scores).like(), kUnsaved);
  op.run(
      [&](const Context& context) { soft_top_k(in, weights, context); },
      [&](const Context& context) { soft_top_k_backward(in, grad_weights, grad_scores, context); });
});

const Definition kRoute("route", [](Op& op) {
  Router in;
  Routes out;
  View grad_weights, grad_scores;
  const Input scores = describe(op, in.weighing, grad_scores);
  op.option("take", in.take);
  op.option("run", in.run);
  const Size queries = op.size_option("queries", in.queries);
  const Size runs = in.run == 0 ? 1 : (queries + 2 * Size(in.run) - 2) / in.run;
  op.result("weights", out.weights, grad_weights, {scores.dtype(), {scores[0], runs, in.take}},
            kUnsaved);
  op.result("indices", out.indices, {DType::i64, {scores[0], runs, in.take}}, kUnsaved);
  op.result("runs", out.runs, {DType::i64, {scores[0], queries}}, kUnsaved);
  op.run([&](const Context& context) { route(in, out, context); },
         [&](const Context& context) { route_backward(in, grad_weights, grad_scores, context); });
});

}  // namespace
}  // namespace attention_grid::schema
