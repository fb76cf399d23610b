// attention_weights and its gradient.
#include "backend/backend.h"
#include "core/scratch.h"
#include "ops/passes.h"
#include "ops/validate.h"

namespace attention_grid {
namespace {

/// Finds each row's maximum and sum, by attention with no values.
void find_stats(Problem& problem, const Planner& planner, Call& call) {
  problem.stats = allocate_tensor(problem.out.dtype, problem.stats_extents(), call);
  run_passes(problem, planner, call);
}

}  // namespace

void attention_weights(const AttentionInputs& inputs, const View& weights, const Context& context) {
  const Checker check("attention_weights", inputs.q.device);
  Problem problem = validate_logits(inputs, check);
  problem.out = validate_weights("weights", weights, problem, check);
  const Planner planner(inputs, score_extents(problem), check);
  if (check.shapes_only() || has_no_queries(problem) || problem.plan.keys == 0) return;
  Call call = Backend::begin(context, check.device());
  const auto kernels = Backend(call).kernels<WeightKernels>(problem.q.dtype);
  if (!kernels.on_engine) {
    problem.plan = planner.write_dense(problem.out, call);
    return kernels.forward(problem, call);
  }
  find_stats(problem, planner, call);
  Backend(call).zero(problem.out, score_extents(problem));
  for (int pass = 0; pass < planner.passes(); ++pass) {
    const Call::Scope scope(call);
    problem.plan = planner.plan(pass, call);
    kernels.forward(problem, call);
  }
}

void attention_weights_backward(const AttentionInputs& inputs, const View& weights,
                                const AttentionGradients& gradients, const Context& context) {
  const Checker check("attention_weights_backward", inputs.q.device, Checker::Pass::backward);
  Problem problem = validate_logits(inputs, check);
  problem.out = validate_weights("weights", weights, problem, check);
  const Gradients results = validate_weight_gradients(inputs, gradients, problem, check);
  const Planner planner(inputs, score_extents(problem), check);
  Call call = Backend::begin(context, check.device());
  if (has_no_queries(problem) || problem.plan.keys == 0) {
    return zero_gradients(problem, results, call);
  }
  const auto kernels = Backend(call).kernels<WeightKernels>(problem.q.dtype);
  if (!kernels.on_engine) {
    problem.plan = planner.band(call);
    return kernels.backward(problem, results, call);
  }
  find_stats(problem, planner, call);
  run_passes_backward(problem, results, planner, call, kernels.backward);
}

}  // namespace attention_grid
