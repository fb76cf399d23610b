#include "ops/passes.h"

#include <array>
#include <cmath>
#include <utility>

#include "backend/backend.h"
#include "core/broadcast.h"
#include "core/scratch.h"
#include "ops/quantize.h"
#include "ops/validate.h"
#include "problem/merge/problem.h"

namespace attention_grid {
namespace {

MergePart as_part(const Strided& out, const Strided& stats) {
  Strided sum = stats;
  if (stats) sum.data = static_cast<uint8_t*>(stats.data) + stats.column * size_of(stats.dtype);
  return {out, stats, sum};
}

// The sinks count in the first pass only. The others get sinks of -inf, because a back end's unit
// for stats may depend on whether there are any.
Strided silent_sinks(const Problem& problem, Call& call) {
  if (!problem.mods.sinks) return {};
  const Strided sinks = allocate_tensor(problem.mods.sinks.dtype, {}, call);
  Backend(call).fill(sinks, {}, -INFINITY);
  return sinks;
}

struct Sum {
  Strided Gradients::*tensor;
  Extents extents;
};

// The gradients that every pass adds to.
std::array<Sum, 6> sums_of(const Problem& p, const Gradients& gradients) {
  return {{{&Gradients::q, {p.batch, p.heads, p.plan.queries, p.head_dim}},
           {&Gradients::k, {p.batch, p.kv_heads, p.plan.keys, p.head_dim}},
           {&Gradients::v, {p.batch, p.kv_heads, p.plan.keys, p.value_dim}},
           {&Gradients::relative_bias, {1, p.heads, 1, 2 * p.mods.radius + 1}},
           {&Gradients::sinks, {1, p.heads}},
           {&Gradients::bias, own_extents(gradients.bias, score_extents(p))}}};
}

DType widest_result(const Problem& problem, Call& call) {
  const DType dtype = problem.q.dtype;
  return engine_for(problem, call).add_gradients != nullptr ? accumulator_dtype(dtype) : dtype;
}

// Adds the passes from `first` on straight to the gradients, if the back end can.
bool add_passes_in_place(Problem& problem, const Gradients& gradients, int first,
                         const Planner& planner, Call& call) {
  const auto add_gradients = engine_for(problem, call).add_gradients;
  if (add_gradients == nullptr || gradients.bias || gradients.relative_bias || gradients.sinks ||
      gradients.q.dtype != accumulator_dtype(problem.q.dtype)) {
    return false;
  }
  for (int pass = first; pass < planner.passes(); ++pass) {
    const Call::Scope scope(call);
    problem.plan = planner.plan(pass, call, problem.group());
    add_gradients(problem, gradients, call);
  }
  return true;
}

}  // namespace

AttentionKernels engine_for(const Problem& problem, Call& call) {
  return Backend(call).kernels<AttentionKernels>(problem.q.dtype);
}

void run_passes(Problem& problem, const Planner& planner, Call& call) {
  if (problem.kv.dtype() == DType::i8 && !engine_for(problem, call).reads_any_source) {
    widen_keys_and_values(problem, call);
  }
  const auto run = [&](int index, Problem& pass) {
    const Call::Scope scope(call);
    pass.plan = planner.plan(index, call, problem.group());
    engine_for(problem, call).forward(pass, call);
  };
  if (planner.passes() == 1) return run(0, problem);

  const Extents extents{problem.batch, problem.heads, problem.plan.queries, problem.value_dim};
  const auto new_stats = [&] {
    return allocate_tensor(accumulator_dtype(problem.q.dtype), problem.stats_extents(), call);
  };
  Problem pass = problem;
  pass.lse = {};
  pass.stats = new_stats();
  run(0, pass);

  // Each later pass is folded into the output, so that the memory does not grow with their number.
  Strided stats = std::exchange(pass.stats, new_stats());
  Strided next_stats = new_stats();
  pass.out = allocate_tensor(problem.out.dtype, extents, call);
  pass.mods.sinks = silent_sinks(problem, call);
  for (int index = 1; index < planner.passes(); ++index) {
    run(index, pass);
    const bool last = index + 1 == planner.passes();
    const MergePart parts[] = {as_part(problem.out, stats), as_part(pass.out, pass.stats)};
    Backend(call).kernels<MergeKernels>().forward(
        {parts, 2, extents, engine_for(problem, call).stats_unit(problem), true},
        as_part(problem.out, last ? problem.stats : next_stats), last ? problem.lse : Strided{},
        call);
    std::swap(stats, next_stats);
  }
}

// Given the merged output and stats, a pass finds the true gradient of each of its logits.
void run_passes_backward(Problem& problem, const Gradients& gradients, const Planner& planner,
                         Call& call, AttentionKernels::Backward backward) {
  const bool of_attention = backward == nullptr;
  if (of_attention) backward = engine_for(problem, call).backward;
  const auto run = [&](int pass, const Gradients& results) {
    const Call::Scope scope(call);
    problem.plan = planner.plan(pass, call, of_attention ? problem.group() : 0);
    backward(problem, results, call);
  };
  run(0, gradients);
  if (planner.passes() == 1) return;

  const auto sums = sums_of(problem, gradients);
  Gradients terms = gradients;
  if (terms.sink_share == SinkShare::alone) terms.sinks = {};
  terms.sink_share = SinkShare::later;
  if (of_attention && add_passes_in_place(problem, terms, 1, planner, call)) return;
  for (const auto& [tensor, extents] : sums) {
    if (terms.*tensor) terms.*tensor = allocate_tensor((terms.*tensor).dtype, extents, call);
  }
  for (int pass = 1; pass < planner.passes(); ++pass) {
    run(pass, terms);
    for (const auto& [tensor, extents] : sums) {
      if (!(terms.*tensor)) continue;
      Backend(call).add(gradients.*tensor, terms.*tensor, extents);
    }
  }
}

void accumulate_passes(Problem& problem, bool first, const Planner& planner, Call& call) {
  const DType accumulator = problem.out.dtype;
  if (first && widest_result(problem, call) == accumulator)
    return run_passes(problem, planner, call);

  const Extents extents{problem.batch, problem.heads, problem.plan.queries, problem.value_dim};
  const Extents stats = problem.stats_extents();
  const auto wide_copy = [&](const Strided& tensor, Extents size) {
    const Strided copy = allocate_tensor(accumulator, size, call);
    Backend(call).zero(copy, size);
    Backend(call).add(copy, tensor, size);
    return copy;
  };
  if (first) {
    Backend(call).zero(problem.out, extents);
    Backend(call).zero(problem.stats, stats);
  }
  Problem part = problem;
  part.out = allocate_tensor(widest_result(problem, call), extents, call);
  part.stats = allocate_tensor(accumulator, stats, call);
  part.lse = {};
  run_passes(part, planner, call);
  if (part.out.dtype != accumulator) part.out = wide_copy(part.out, extents);

  // Every piece of a row reads the earlier stats, while the first writes the new ones.
  const MergePart parts[] = {as_part(problem.out, wide_copy(problem.stats, stats)),
                             as_part(part.out, part.stats)};
  Backend(call).kernels<MergeKernels>().forward(
      {parts, 2, extents, engine_for(problem, call).stats_unit(problem), true},
      as_part(problem.out, problem.stats), problem.lse, call);
}

void accumulate_passes_backward(Problem& problem, const Gradients& gradients, bool first,
                                const Planner& planner, Call& call) {
  if (first && widest_result(problem, call) == gradients.q.dtype) {
    return run_passes_backward(problem, gradients, planner, call);
  }
  if (first) zero_gradients(problem, gradients, call);
  if (add_passes_in_place(problem, gradients, 0, planner, call)) return;

  const auto sums = sums_of(problem, gradients);
  Gradients terms = gradients;
  terms.q.dtype = terms.k.dtype = terms.v.dtype = widest_result(problem, call);
  for (const auto& [tensor, extents] : sums) {
    if (terms.*tensor) terms.*tensor = allocate_tensor((terms.*tensor).dtype, extents, call);
  }
  run_passes_backward(problem, terms, planner, call);

  for (const auto& [tensor, extents] : sums) {
    if (terms.*tensor) Backend(call).add(gradients.*tensor, terms.*tensor, extents);
  }
}

void zero_gradients(const Problem& problem, const Gradients& gradients, Call& call) {
  for (const auto& [tensor, extents] : sums_of(problem, gradients)) {
    if (gradients.*tensor) Backend(call).zero(gradients.*tensor, extents);
  }
}

}  // namespace attention_grid
