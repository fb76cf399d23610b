#include "attention_grid/hierarchical.h"

#include "backend/backend.h"
#include "backend/isa_tag.h"
#include "core/scratch.h"
#include "ops/passes.h"
#include "ops/validate.h"
#include "problem/hierarchical/problem.h"

namespace attention_grid {
namespace {

/// A validated call, in terms of the caller's tensors.
struct Arguments {
  Arguments(const char* op, Checker::Pass pass, const HierarchicalInputs& inputs,
            const HierarchicalOutputs& outputs)
      : check(op, inputs.q.device, pass), block_size(inputs.block_size), causal(inputs.causal) {
    problem = validate(plain_inputs(inputs), {outputs.out, {}, {}}, check);
    const int32_t queries = problem.plan.queries;
    const int32_t keys =
        check.within("the length of k", problem.plan.keys, 0, hierarchical::kMaxTokens);
    check.within(causal ? "the length of q" : "the length of q without causal", queries,
                 causal ? 0 : keys, keys);
    if (block_size < 1) check.fail("block_size", "be at least 1", static_cast<double>(block_size));
    if (inputs.key_mask) {
      mask = check.input("key_mask", inputs.key_mask, kBoolean,
                         {Axis::batch(problem.batch), Axis::column("Nk", keys)});
    }
    if (outputs.stats) {
      problem.stats = check.result("stats", outputs.stats, {accumulator_dtype(inputs.q.dtype)},
                                   {Axis::batch(problem.batch), Axis::head("H", problem.heads),
                                    Axis::row("rows", stats_extents().rows),
                                    Axis::column("columns", stats_extents().columns)});
    }
  }

  Extents stats_extents() const {
    const int64_t queries = problem.plan.queries;
    return {problem.batch, problem.heads, causal ? queries : 2 * queries + hierarchical::kSpareRows,
            causal ? 2 : 4};
  }

  HierarchicalProblem whole() const {
    return {problem, mask, {problem.plan.keys, block_size, causal}};
  }

  Checker check;
  Problem problem;
  Strided mask;
  int64_t block_size;
  bool causal;
};

}  // namespace

void hierarchical_attention(const HierarchicalInputs& inputs, const HierarchicalOutputs& outputs,
                            const Context& context) {
  const Arguments arguments("hierarchical_attention", Checker::Pass::forward, inputs, outputs);
  if (arguments.check.shapes_only() || has_no_queries(arguments.problem)) return;
  Call call = Backend::begin(context, inputs.q.device);
  HierarchicalProblem problem = arguments.whole();
  Strided& stats = problem.attention.stats;
  if (!inputs.causal && stats) {
    Backend(call).zero(stats, arguments.stats_extents());
  } else if (!inputs.causal) {
    stats = allocate_tensor(accumulator_dtype(inputs.q.dtype), arguments.stats_extents(), call);
  }
  Backend(call).kernels<HierarchicalKernels>(inputs.q.dtype).forward(problem, call);
  tag_isa(arguments.problem.stats, arguments.stats_extents(), call);
}

void hierarchical_attention_backward(const HierarchicalInputs& inputs,
                                     const HierarchicalOutputs& outputs,
                                     const HierarchicalGradients& gradients,
                                     const Context& context) {
  const Arguments arguments("hierarchical_attention_backward", Checker::Pass::backward, inputs,
                            outputs);
  if (!outputs.stats)
    arguments.check.fail("stats", "be the tensor that hierarchical_attention wrote", "none");
  const Gradients results = validate_gradients(
      plain_inputs(inputs), {gradients.out, {}, gradients.q, gradients.k, gradients.v, {}, {}, {}},
      arguments.problem, arguments.check);
  Call call = Backend::begin(context, inputs.q.device);
  if (has_no_queries(arguments.problem)) return zero_gradients(arguments.problem, results, call);
  HierarchicalProblem problem = arguments.whole();
  problem.attention.stats = follow_isa(problem.attention.stats, arguments.stats_extents(), call);
  Backend(call).kernels<HierarchicalKernels>(inputs.q.dtype).backward(problem, results, call);
}

}  // namespace attention_grid
