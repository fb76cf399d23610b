#include "attention_grid/attention.h"

#include "attention/validate.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "plan/planner.h"
#include "portable/ops.h"

namespace attention_grid {
namespace {

Extents score_extents(const Problem& problem) {
  return {problem.batch, problem.heads, problem.plan.queries, problem.plan.keys};
}

bool has_no_queries(const Problem& problem) {
  return problem.batch == 0 || problem.heads == 0 || problem.plan.queries == 0;
}

void zero(const View& view, Call& call) {
  if (!view) return;
  int64_t sizes[4] = {1, 1, 1, 1};
  int64_t strides[4] = {};
  for (int axis = 0; axis < view.rank; ++axis) {
    sizes[axis + 4 - view.rank] = view.shape[axis];
    strides[axis + 4 - view.rank] = view.strides[axis];
  }
  portable_ops(call.device())
      .zero({view.data, view.dtype, strides[0], strides[1], strides[2], strides[3]},
            {sizes[0], sizes[1], sizes[2], sizes[3]}, call);
}

}  // namespace

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const Context& context) {
  const Checker check("attention", inputs.q.device);
  Problem problem = validate(inputs, outputs, check);
  const Planner planner(inputs, score_extents(problem), check);
  if (has_no_queries(problem)) return;

  Call call(context, check.device());
  problem.plan = planner.plan(0, call);
  (check.on_host() ? cpu::attention : cuda::attention)(problem, call);
}

void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                        const AttentionGradients& gradients, const Context& context) {
  const Checker check("attention_backward", inputs.q.device);
  Problem problem = validate(inputs, outputs, check);
  if (!outputs.stats) check.fail("stats", "be the tensor that attention wrote", "none");
  const Gradients results = validate_gradients(inputs, gradients, problem, check);
  const Planner planner(inputs, score_extents(problem), check);

  Call call(context, check.device());
  if (has_no_queries(problem)) {
    for (const View& view :
         {gradients.k, gradients.v, gradients.bias, gradients.relative_bias, gradients.sinks}) {
      zero(view, call);
    }
    return;
  }
  problem.plan = planner.plan(0, call);
  (check.on_host() ? cpu::attention_backward : cuda::attention_backward)(problem, results, call);
}

}  // namespace attention_grid
