#include "attention_grid/routing.h"

#include <cmath>

#include "backend/backend.h"
#include "core/check.h"
#include "plan/plan.h"
#include "problem/routing/problem.h"

namespace attention_grid {
namespace {

/// For soft_top_k, which weighs every token.
Routing validate(const SoftTopK& inputs, const Checker& check) {
  Routing r;
  r.scores = check.input("scores", inputs.scores, kFloats, {Axis::batch(), Axis::column("N")});
  r.batch = check.within("the batch size of scores", inputs.scores.shape[0], 0, kMaxLength);
  r.length = r.take =
      check.within("the number of scores", inputs.scores.shape[1], 0, kMaxLength / 2);
  check.rows("the size of scores", {r.batch, 1, r.length});
  if (inputs.mask) {
    r.mask = check.input("mask", inputs.mask, kBoolean,
                         {Axis::batch(r.batch), Axis::column("N", r.length)});
  }
  if (!(inputs.k >= 0)) check.fail("k", "be at least 0", inputs.k);
  if (!(inputs.epsilon > 0 && std::isfinite(inputs.epsilon))) {
    check.fail("epsilon", "be positive and finite", inputs.epsilon);
  }
  r.k = inputs.k;
  r.epsilon = inputs.epsilon;
  r.by_token = true;
  return r;
}

Routing validate(const Router& router, const Checker& check) {
  Routing r = validate(router.weighing, check);
  r.by_token = false;
  r.take = check.within("take", router.take, 1, kMaxLength / 2);
  if (r.take < r.k) check.fail("take", "be at least k = " + std::to_string(r.k), r.take);
  r.run = check.within("run", router.run, 0, kMaxLength / 2);
  r.queries = check.within("queries", router.queries, 0, r.length);
  r.choices = r.run == 0 ? 1 : (r.queries + 2 * r.run - 2) / r.run;
  return r;
}

Strided per_token(const char* name, const View& view, const Routing& r, const Checker& check) {
  return check.result(name, view, {r.scores.dtype},
                      {Axis::batch(r.batch), Axis::column("N", r.length)});
}

Strided per_rank(const char* name, const View& view, DType dtype, const Routing& r,
                 const Checker& check) {
  return check.result(
      name, view, {dtype},
      {Axis::batch(r.batch), Axis::row("R", r.choices), Axis::column("take", r.take)});
}

void run(const Routing& r, const Checker& check, const Context& context) {
  if (check.shapes_only()) return;
  Call call = Backend::begin(context, check.device());
  Backend(call).kernels<RoutingKernels>().route(r, call);
}

void run_backward(Routing r, const View& scores_gradient, const Checker& check,
                  const Context& context) {
  r.scores_gradient = check.output("the gradient of scores", scores_gradient, {r.scores.dtype},
                                   {Axis::batch(r.batch), Axis::column("N", r.length)});
  if (r.batch > 0 && r.length > 0) run(r, check, context);
}

}  // namespace

void soft_top_k(const SoftTopK& inputs, const View& weights, const Context& context) {
  const Checker check("soft_top_k", inputs.scores.device);
  Routing r = validate(inputs, check);
  r.weights = per_token("weights", weights, r, check);
  if (r.length > 0) run(r, check, context);
}

void soft_top_k_backward(const SoftTopK& inputs, const View& weights_gradient,
                         const View& scores_gradient, const Context& context) {
  const Checker check("soft_top_k_backward", inputs.scores.device, Checker::Pass::backward);
  Routing r = validate(inputs, check);
  r.weights = per_token("the gradient of weights", weights_gradient, r, check);
  run_backward(r, scores_gradient, check, context);
}

void route(const Router& router, const Routes& routes, const Context& context) {
  const Checker check("route", router.weighing.scores.device);
  Routing r = validate(router, check);
  r.weights = per_rank("weights", routes.weights, r.scores.dtype, r, check);
  r.indices = per_rank("indices", routes.indices, DType::i64, r, check);
  r.runs = check.output("runs", routes.runs, {DType::i64},
                        {Axis::batch(r.batch), Axis::column("queries", r.queries)});
  run(r, check, context);
}

void route_backward(const Router& router, const View& weights_gradient, const View& scores_gradient,
                    const Context& context) {
  const Checker check("route_backward", router.weighing.scores.device, Checker::Pass::backward);
  Routing r = validate(router, check);
  r.weights = per_rank("the gradient of weights", weights_gradient, r.scores.dtype, r, check);
  run_backward(r, scores_gradient, check, context);
}

}  // namespace attention_grid
