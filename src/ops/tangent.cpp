// The tangents of attention, of attention_weights, and of their gradients.
#include "attention_grid/tangent.h"

#include "backend/backend.h"
#include "backend/isa_tag.h"
#include "core/scratch.h"
#include "ops/passes.h"
#include "ops/validate.h"
#include "problem/attention/tangent.h"

namespace attention_grid {
namespace {

/// Checks a call, and runs its passes.
class Differentiation {
 public:
  /// For `dense`, `outputs.out` holds the weights.
  Differentiation(const char* op, bool dense, const AttentionInputs& inputs,
                  const AttentionOutputs& outputs, std::span<const AttentionDirection> along)
      : inputs_(inputs),
        check_(op, inputs.q.device, Checker::Pass::backward),
        p_{dense ? validate_logits(inputs, check_) : validate(inputs, outputs, check_), dense},
        accumulator_(accumulator_dtype(p_.q.dtype)),
        planner_(inputs, score_extents(p_), check_) {
    if (!check_.on_host()) check_.fail("q", "be on cpu", "another device");
    if (dense) {
      p_.out = validate_weights("weights", outputs.out, p_, check_);
    } else if (!outputs.stats) {
      check_.fail("stats", "be the tensor that attention wrote", "none");
    }
    p_.order = check_.within("the number of directions", std::ssize(along), 1, 2);
    for (int i = 0; i < p_.order; ++i) p_.along[i] = read(along[i]);
  }

  void forward(const AttentionPart& tangents, const Context& context) {
    const Axis batch = Axis::batch(p_.batch);
    const Axis heads = Axis::head("H", p_.heads);
    const Axis queries = Axis::row("Nq", p_.plan.queries);
    const Strided out = check_.output(
        "the tangent of out", tangents.out, {p_.dense ? accumulator_ : p_.q.dtype},
        {batch, heads, queries, Axis::column(p_.dense ? "Nk" : "Dv", p_.out_extents().columns)});
    Strided lse;
    if (tangents.lse) {
      lse = check_.output("the tangent of lse", tangents.lse, {accumulator_},
                          {batch, heads, queries});
    }
    if (is_empty()) return;
    Call call = Backend::begin(context, check_.device());
    find_stats(call);
    for (int i = 0; i < 2 && p_.order == 2; ++i) {
      TangentProblem one = p_;
      one.order = 1;
      one.along[0] = p_.along[i];
      one.value_dim = 0;
      one.dense = false;
      p_.along[i].lse = per_row(1, call);
      write_tangents(one, {}, p_.along[i].lse, call);
    }
    write_tangents(p_, out, lse ? lse : per_row(1, call), call);
  }

  void backward(const AttentionGradients& gradients, const Context& context) {
    const Gradients results = p_.dense ? validate_weight_gradients(inputs_, gradients, p_, check_)
                                       : validate_gradients(inputs_, gradients, p_, check_);
    Call call = Backend::begin(context, check_.device());
    if (is_empty()) return zero_gradients(p_, results, call);
    find_stats(call);
    const Strided lse = per_row(1, call);
    p_.deltas = per_row(2, call);
    {
      const Call::Scope scope(call);
      const Strided out = allocate_tensor(accumulator_, p_.out_extents(), call);
      write_tangents(p_, out, lse, call);
      kernels(call).find_deltas(p_, results, out, call);
    }
    p_.along[0].lse = lse;
    run_passes_backward(p_, results, planner_, call, kernels(call).backward);
  }

 private:
  bool is_empty() const { return has_no_queries(p_) || (p_.dense && p_.plan.keys == 0); }

  TangentKernels kernels(const Call& call) const {
    return Backend::cpu_kernels<TangentKernels>(call.isa(), p_.q.dtype);
  }

  Strided per_row(int64_t columns, Call& call) const {
    return allocate_tensor(accumulator_, p_.row_extents(columns), call);
  }

  Direction read(const AttentionDirection& along) const {
    const auto like = [&](const char* name, const View& tangent, const View& of, DTypes dtypes,
                          Axes axes) -> Strided {
      if (!tangent) return {};
      if (!of) check_.fail(name, "be left out along with its input", "a tensor");
      const Strided tensor = check_.broadcast(name, tangent, dtypes, axes);
      if (describe_shape(tangent) != describe_shape(of)) {
        check_.fail(name, "have the shape of its input, " + describe_shape(of),
                    describe_shape(tangent));
      }
      return tensor;
    };
    const DType dtype = p_.q.dtype;
    const Axis heads = Axis::head("H");
    const Axis columns = Axis::column("D");
    const Axes all = {Axis::batch(), heads, Axis::row("N"), columns};
    return {like("the tangent of q", along.q, inputs_.q, {dtype}, all),
            like("the tangent of k", along.k, inputs_.k, {dtype}, all),
            like("the tangent of v", along.v, p_.dense ? View{} : inputs_.v, {dtype}, all),
            like("the tangent of bias", along.bias, inputs_.bias, {dtype, accumulator_}, all),
            like("the tangent of relative_bias", along.relative_bias, inputs_.relative_bias,
                 {accumulator_}, {heads, columns}),
            like("the tangent of sinks", along.sinks, inputs_.sinks, {accumulator_}, {heads}),
            {}};
  }

  void find_stats(Call& call) {
    if (p_.dense) {
      p_.stats = per_row(2, call);
      run_passes(p_, planner_, call);
    } else {
      p_.stats = follow_isa(p_.stats, p_.stats_extents(), call);
    }
  }

  void write_tangents(TangentProblem& problem, const Strided& out, const Strided& lse,
                      Call& call) const {
    const Extents extents = problem.out_extents();
    const Strided sums =
        !out || out.dtype == accumulator_ ? out : allocate_tensor(accumulator_, extents, call);
    if (sums) Backend(call).zero(sums, extents);
    Backend(call).zero(lse, problem.row_extents(1));
    for (int pass = 0; pass < planner_.passes(); ++pass) {
      const Call::Scope scope(call);
      problem.plan = planner_.plan(pass, call);
      kernels(call).add_terms(problem, sums, lse, call);
    }
    kernels(call).finish(problem, sums, lse, out, call);
  }

  const AttentionInputs& inputs_;
  Checker check_;
  TangentProblem p_;
  DType accumulator_;
  Planner planner_;
};

}  // namespace

void attention_tangent(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                       std::span<const AttentionDirection> along, const AttentionPart& tangents,
                       const Context& context) {
  Differentiation("attention_tangent", false, inputs, outputs, along).forward(tangents, context);
}

void attention_backward_tangent(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                                const AttentionDirection& along,
                                const AttentionGradients& gradients, const Context& context) {
  Differentiation("attention_backward_tangent", false, inputs, outputs, {&along, 1})
      .backward(gradients, context);
}

void attention_weights_tangent(const AttentionInputs& inputs, const View& weights,
                               std::span<const AttentionDirection> along, const View& tangent,
                               const Context& context) {
  Differentiation("attention_weights_tangent", true, inputs, {weights, {}, {}}, along)
      .forward({tangent, {}}, context);
}

void attention_weights_backward_tangent(const AttentionInputs& inputs, const View& weights,
                                        const AttentionDirection& along,
                                        const AttentionGradients& gradients,
                                        const Context& context) {
  Differentiation("attention_weights_backward_tangent", true, inputs, {weights, {}, {}},
                  {&along, 1})
      .backward(gradients, context);
}

}  // namespace attention_grid
