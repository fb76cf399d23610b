#include "attention_grid/attention.h"

#include "attention_grid/accumulate.h"
#include "backend/backend.h"
#include "backend/isa_tag.h"
#include "ops/passes.h"
#include "ops/validate.h"

namespace attention_grid {

void attention(const AttentionInputs& inputs, const AttentionOutputs& outputs,
               const Context& context) {
  const Checker check("attention", inputs.q.device);
  Problem problem = validate_cached(inputs, outputs, check);
  const Planner planner(inputs, score_extents(problem), check);
  if (check.shapes_only() || has_no_queries(problem)) return;
  Call call = Backend::begin(context, check.device());
  run_passes(problem, planner, call);
  tag_isa(problem.stats, problem.stats_extents(), call);
}

void attention_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                        const AttentionGradients& gradients, const Context& context) {
  const Checker check("attention_backward", inputs.q.device, Checker::Pass::backward);
  Problem problem = validate(inputs, outputs, check);
  if (!outputs.stats) check.fail("stats", "be the tensor that attention wrote", "none");
  const Gradients results = validate_gradients(inputs, gradients, problem, check);
  const Planner planner(inputs, score_extents(problem), check);
  Call call = Backend::begin(context, check.device());
  if (has_no_queries(problem)) {
    zero_gradients(problem, results, call);
  } else {
    problem.stats = follow_isa(problem.stats, problem.stats_extents(), call);
    run_passes_backward(problem, results, planner, call);
  }
}

void attention_accumulate(const AttentionInputs& inputs, const AttentionOutputs& running,
                          bool first, const Context& context) {
  const Checker check("attention_accumulate", inputs.q.device);
  Problem problem = validate(inputs, running, check, true);
  if (!running.stats) check.fail("stats", "be a tensor", "none");
  const Planner planner(inputs, score_extents(problem), check);
  if (has_no_queries(problem)) return;
  Call call = Backend::begin(context, check.device());
  if (!first) resume_isa(problem.stats, problem.stats_extents(), call);
  accumulate_passes(problem, first, planner, call);
  tag_isa(problem.stats, problem.stats_extents(), call);
}

void attention_accumulate_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                                   const AttentionGradients& gradients, bool first,
                                   const Context& context, bool repeats_sinks) {
  const Checker check("attention_accumulate_backward", inputs.q.device, Checker::Pass::backward);
  Problem problem = validate(inputs, outputs, check);
  if (!outputs.stats) check.fail("stats", "be the tensor that attention_accumulate wrote", "none");
  Gradients sums = validate_gradients(inputs, gradients, problem, check, true);
  sums.sink_share = first ? SinkShare::first : SinkShare::later;
  if (!repeats_sinks) sums.sink_share = SinkShare::alone;
  const Planner planner(inputs, score_extents(problem), check);
  Call call = Backend::begin(context, check.device());
  if (!has_no_queries(problem)) {
    problem.stats = follow_isa(problem.stats, problem.stats_extents(), call);
    accumulate_passes_backward(problem, sums, first, planner, call);
  } else if (first) {
    zero_gradients(problem, sums, call);
  }
}

}  // namespace attention_grid
