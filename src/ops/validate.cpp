#include "ops/validate.h"

#include <cmath>
#include <limits>

#include "ops/quantize.h"

namespace attention_grid {
namespace {

constexpr DTypes kBesideInt8 = {DType::f32, DType::bf16, DType::f16};

// The axes that a problem's tensors share.
struct ProblemAxes {
  explicit ProblemAxes(const Problem& problem)
      : batch(Axis::batch(problem.batch)),
        heads(Axis::head("H", problem.heads)),
        kv_heads(Axis::head("Hkv", problem.kv_heads)),
        queries(Axis::row("Nq", problem.plan.queries)),
        keys(Axis::row("Nk", problem.plan.keys)),
        key_columns(Axis::column("Nk", problem.plan.keys)),
        head_dim(Axis::column("D", problem.head_dim)),
        value_dim(Axis::column("Dv", problem.value_dim)) {}

  Axis batch, heads, kv_heads, queries, keys, key_columns, head_dim, value_dim;
};

// Whether the kernels, which work in the accumulator dtype, would see a finite number.
bool is_finite_in(DType dtype, double value) {
  return dtype == DType::f64 ? std::isfinite(value)
                             : std::abs(value) <= std::numeric_limits<float>::max();
}

int32_t widest_head(const Checker& check) {
  return check.device().kind == DeviceKind::cuda ? kMaxCudaHeadDim : kMaxHeadDim;
}

Int8Format read_int8(const char* name, const View& rows, bool are_keys, const Checker& check) {
  const Int8Format format = int8_format(name, rows, are_keys, check);
  if (rows.strides[3] != 1 && rows.data != nullptr && rows.shape[2] > 0) {
    check.fail(name, "have a last stride of 1 in int8", std::to_string(rows.strides[3]));
  }
  return format;
}

void read_queries_and_keys(const AttentionInputs& inputs, DType stored, const Checker& check,
                           Problem& problem) {
  const bool int8 = stored == DType::i8;
  problem.q = check.input("q", inputs.q, int8 ? kBesideInt8 : kFloats,
                          {Axis::batch(), Axis::head("H"), Axis::row("Nq"), Axis::column("D")});
  problem.batch = check.within("the batch size of q", inputs.q.shape[0], 0, kMaxLength);
  problem.heads = check.within("the number of heads in q", inputs.q.shape[1], 0, kMaxLength);
  problem.plan.queries = check.within("the length of q", inputs.q.shape[2], 0, kMaxLength);
  problem.head_dim =
      check.within("the head dimension of q", inputs.q.shape[3], 0, widest_head(check));

  problem.kv.k = check.input("k", inputs.k, {stored},
                             {Axis::batch(problem.batch), Axis::head("Hkv"), Axis::row("Nk"),
                              Axis::column("D", int8 ? Axis::kAny : problem.head_dim)});
  if (int8 && read_int8("k", inputs.k, true, check).width != problem.head_dim) {
    check.fail("k",
               "be quantised from rows of q's " + std::to_string(problem.head_dim) + " channels",
               "shape " + describe_shape(inputs.k));
  }
  problem.kv_heads = check.within("the number of heads in k", inputs.k.shape[1], 0, kMaxLength);
  problem.plan.keys = check.within("the length of k", inputs.k.shape[2], 0, kMaxLength);
  check.rows("B * H * max(Nq, Nk) of q and k",
             {problem.batch, problem.heads, greater(problem.plan.queries, problem.plan.keys)});
  problem.plan.top_left = inputs.top_left;
  if (problem.heads > 0 && (problem.kv_heads == 0 || problem.heads % problem.kv_heads != 0)) {
    check.fail("k", "have a number of heads that divides q's " + std::to_string(problem.heads),
               problem.kv_heads);
  }
}

void read_scale_and_softcap(const AttentionInputs& inputs, const Checker& check, Problem& problem) {
  problem.mods.scale = checked_scale(inputs.scale, problem.head_dim, problem.q.dtype, check);
  problem.mods.softcap = inputs.softcap.value_or(0);
  if (inputs.softcap &&
      !(problem.mods.softcap > 0 && is_finite_in(problem.q.dtype, problem.mods.softcap) &&
        is_finite_in(problem.q.dtype, 1 / problem.mods.softcap))) {
    check.fail("softcap", "be positive and finite", problem.mods.softcap);
  }
}

void read_biases(const AttentionInputs& inputs, const Checker& check, Problem& problem) {
  const ProblemAxes axes(problem);
  const DType accumulator = accumulator_dtype(problem.q.dtype);
  if (inputs.bias) {
    problem.mods.bias = check.broadcast("bias", inputs.bias, {problem.q.dtype, accumulator},
                                        {axes.batch, axes.heads, axes.queries, axes.key_columns});
  }
  if (inputs.relative_bias) {
    problem.mods.relative_bias = check.input("relative_bias", inputs.relative_bias, {accumulator},
                                             {axes.heads, Axis::column("2R+1")});
    const int64_t entries = inputs.relative_bias.shape[1];
    if (entries % 2 == 0) {
      check.fail("relative_bias", "have an odd number of columns, 2R+1", std::to_string(entries));
    }
    problem.mods.radius = check.within("the radius of relative_bias", entries / 2, 0, kMaxLength);
  }
  if (inputs.alibi_slopes) {
    problem.mods.slopes = check.broadcast("alibi_slopes", inputs.alibi_slopes, {accumulator},
                                          {axes.batch, axes.heads});
  }
  if (inputs.sinks)
    problem.mods.sinks = check.input("sinks", inputs.sinks, {accumulator}, {axes.heads});
}

void read_dropout(const AttentionInputs& inputs, const Checker& check, Problem& problem) {
  problem.dropout = inputs.dropout;
  if (!(inputs.dropout >= 0 && inputs.dropout <= 1)) {
    check.fail("dropout", "be between 0 and 1", inputs.dropout);
  }
  if (inputs.dropout == 0) return;
  problem.seed = check.broadcast("seed", inputs.seed, {DType::i64}, {Axis::column("size", 1)})
                     .at<const int64_t>(0, 0);
}

Problem read_logits(const AttentionInputs& inputs, DType stored, const Checker& check) {
  Problem problem;
  read_queries_and_keys(inputs, stored, check, problem);
  read_scale_and_softcap(inputs, check, problem);
  read_biases(inputs, check, problem);
  return problem;
}

Problem read_problem(const AttentionInputs& inputs, DType stored, const AttentionOutputs& outputs,
                     const Checker& check, bool wide) {
  Problem problem = read_logits(inputs, stored, check);
  const DType dtype = problem.q.dtype;
  check.refuse_f64_on_cuda("q", inputs.q);
  const ProblemAxes axes(problem);
  problem.kv.v = check.input("v", inputs.v, {problem.kv.dtype()},
                             {axes.batch, axes.kv_heads, axes.keys, Axis::column("Dv")});
  const int64_t value_dim =
      stored == DType::i8 ? read_int8("v", inputs.v, false, check).width : inputs.v.shape[3];
  problem.value_dim = check.within("the head dimension of v", value_dim, 0, widest_head(check));
  read_dropout(inputs, check, problem);

  problem.out =
      check.result("out", outputs.out, {wide ? accumulator_dtype(dtype) : dtype},
                   {axes.batch, axes.heads, axes.queries, Axis::column("Dv", problem.value_dim)});
  if (outputs.lse) {
    problem.lse = check.result("lse", outputs.lse, {accumulator_dtype(dtype)},
                               {axes.batch, axes.heads, axes.queries});
  }
  if (outputs.stats) {
    problem.stats = check.result("stats", outputs.stats, {accumulator_dtype(dtype)},
                                 {axes.batch, axes.heads, axes.queries, Axis::column("S", 2)});
  }
  problem.may_quantize =
      !outputs.stats && (size_of(dtype) == 2 || inputs.precision == Precision::high);
  return problem;
}

Gradients read_logit_gradients(const AttentionInputs& inputs, const AttentionGradients& gradients,
                               const Problem& problem, const Checker& check, bool wide) {
  const DType dtype = problem.q.dtype;
  const DType accumulator = accumulator_dtype(dtype);
  const ProblemAxes axes(problem);
  Gradients result;
  result.q = check.output("the gradient of q", gradients.q, {wide ? accumulator : dtype},
                          {axes.batch, axes.heads, axes.queries, axes.head_dim});
  result.k = check.output("the gradient of k", gradients.k, {wide ? accumulator : dtype},
                          {axes.batch, axes.kv_heads, axes.keys, axes.head_dim});
  if (gradients.bias) {
    result.bias = check.gradient("the gradient of bias", gradients.bias, {accumulator}, inputs.bias,
                                 {axes.batch, axes.heads, axes.queries, axes.key_columns});
  }
  if (gradients.relative_bias) {
    result.relative_bias =
        check.gradient("the gradient of relative_bias", gradients.relative_bias, {accumulator},
                       inputs.relative_bias, {axes.heads, Axis::column("2R+1")});
  }
  if (gradients.sinks) {
    result.sinks = check.gradient("the gradient of sinks", gradients.sinks, {accumulator},
                                  inputs.sinks, {axes.heads});
  }
  return result;
}

}  // namespace

double checked_scale(std::optional<double> scale, int32_t head_dim, DType dtype,
                     const Checker& check) {
  const double value = scale.value_or(1 / std::sqrt(greater(head_dim, 1)));
  if (!is_finite_in(dtype, value)) check.fail("scale", "be finite", value);
  return value;
}

Problem validate_logits(const AttentionInputs& inputs, const Checker& check) {
  return read_logits(inputs, inputs.q.dtype, check);
}

Problem validate(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                 const Checker& check, bool wide) {
  return read_problem(inputs, inputs.q.dtype, outputs, check, wide);
}

Problem validate_cached(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                        const Checker& check) {
  const Problem problem = read_problem(inputs, cached_dtype(inputs), outputs, check, false);
  if (problem.kv.dtype() == DType::i8 && outputs.stats && !check.shapes_only()) {
    check.fail("k", "be floats in a call that is recorded for a gradient", "int8");
  }
  return problem;
}

Strided validate_weights(const char* name, const View& view, const Problem& problem,
                         const Checker& check) {
  const ProblemAxes axes(problem);
  return check.result(name, view, {accumulator_dtype(problem.q.dtype)},
                      {axes.batch, axes.heads, axes.queries, axes.key_columns});
}

Gradients validate_weight_gradients(const AttentionInputs& inputs,
                                    const AttentionGradients& gradients, const Problem& problem,
                                    const Checker& check) {
  if (gradients.lse || gradients.v) {
    check.fail("the gradients of lse and v", "be left out", "a tensor");
  }
  Gradients result = read_logit_gradients(inputs, gradients, problem, check, false);
  result.out = validate_weights("the gradient of weights", gradients.out, problem, check);
  return result;
}

Gradients validate_gradients(const AttentionInputs& inputs, const AttentionGradients& gradients,
                             const Problem& problem, const Checker& check, bool wide) {
  const DType dtype = problem.q.dtype;
  const DType accumulator = accumulator_dtype(dtype);
  const ProblemAxes axes(problem);
  Gradients result = read_logit_gradients(inputs, gradients, problem, check, wide);
  result.out = check.input("the gradient of out", gradients.out, {dtype},
                           {axes.batch, axes.heads, axes.queries, axes.value_dim});
  if (gradients.lse) {
    result.lse = check.input("the gradient of lse", gradients.lse, {accumulator},
                             {axes.batch, axes.heads, axes.queries});
  }
  result.v = check.output("the gradient of v", gradients.v, {wide ? accumulator : dtype},
                          {axes.batch, axes.kv_heads, axes.keys, axes.value_dim});
  return result;
}

}  // namespace attention_grid
