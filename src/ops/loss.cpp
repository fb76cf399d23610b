#include "attention_grid/loss.h"

#include <string>

#include "backend/backend.h"
#include "core/check.h"
#include "problem/loss/problem.h"

namespace attention_grid {
namespace {

constexpr int32_t kMaxClasses = 1 << 30;

LogitRows read_rows(const char* name, const View& view, const Checker& check) {
  LogitRows p;
  p.input = check.input(name, view, kFloats, {Axis::row("N"), Axis::column("V")});
  p.rows = view.shape[0];
  if (view.shape[1] < 1 || view.shape[1] > kMaxClasses) {
    check.fail(name, "have between 1 and 2^30 classes", describe_shape(view));
  }
  p.classes = static_cast<int32_t>(view.shape[1]);
  check.refuse_f64_on_cuda(name, view);
  return p;
}

Strided read_output(const char* name, const View& view, const LogitRows& p, const Checker& check) {
  return check.output_in_place(name, view, {p.input.dtype},
                               {Axis::row("N", p.rows), Axis::column("V", p.classes)});
}

void check_targets(const LossProblem& p, const Checker& check) {
  for (int64_t row = 0; row < p.rows; ++row) {
    const int64_t target = p.target(row);
    if (p.is_class(target) || target == p.ignore_index) continue;
    check.fail("targets",
               "be between 0 and " + std::to_string(p.classes - 1) + ", or ignore_index (" +
                   std::to_string(p.ignore_index) + ")",
               std::to_string(target));
  }
}

void read_formula(const CrossEntropy& inputs, LossProblem& p, const Checker& check) {
  if (inputs.class_weight) {
    p.class_weight =
        check.input("class_weight", inputs.class_weight, {accumulator_dtype(p.input.dtype)},
                    {Axis::column("V", p.classes)});
  }
  p.smoothing = inputs.label_smoothing;
  if (!(p.smoothing >= 0 && p.smoothing <= 1)) {
    check.fail("label_smoothing", "be between 0 and 1", p.smoothing);
  }
  p.softcap = inputs.softcap.value_or(0);
  if (inputs.softcap && !(p.softcap >= 1e-30 && p.softcap <= 1e30)) {
    check.fail("softcap", "be between 1e-30 and 1e30", p.softcap);
  }
}

}  // namespace

void cross_entropy(const CrossEntropy& inputs, const CrossEntropyResults& results,
                   const Context& context) {
  const Checker check("cross_entropy", inputs.logits.device);
  LossProblem p;
  static_cast<LogitRows&>(p) = read_rows("logits", inputs.logits, check);
  const Axis rows = Axis::row("N", p.rows);
  const DType real = accumulator_dtype(p.input.dtype);
  p.targets = check.input("targets", inputs.targets, kIntegers, {rows});
  p.ignore_index = inputs.ignore_index;
  if (inputs.weights) p.weights = check.broadcast("weights", inputs.weights, {real}, {rows});
  read_formula(inputs, p, check);
  if (results.losses) p.losses = check.output("losses", results.losses, {real}, {rows});
  if (results.gradient) p.output = read_output("gradient", results.gradient, p, check);
  if (results.predictions) {
    p.predictions = check.output("predictions", results.predictions, kIntegers, {rows});
  }
  if (check.on_host()) check_targets(p, check);
  if (check.shapes_only() || p.rows == 0) return;
  Call call = Backend::begin(context, check.device());
  Backend(call).kernels<LossKernels>(p.input.dtype).cross_entropy(p, call);
}

void log_softmax(const View& logits, const View& out, const Context& context) {
  const Checker check("log_softmax", logits.device);
  LogitRows p = read_rows("logits", logits, check);
  p.output = read_output("out", out, p, check);
  if (check.shapes_only() || p.rows == 0) return;
  Call call = Backend::begin(context, check.device());
  Backend(call).kernels<LossKernels>(p.input.dtype).log_softmax(p, call);
}

void log_softmax_backward(const View& out, const View& grad_out, const View& grad_logits,
                          const Context& context) {
  const Checker check("log_softmax_backward", out.device);
  LogitRows p = read_rows("out", out, check);
  const Strided log_probabilities = p.input;
  p.input = check.input("grad_out", grad_out, {out.dtype},
                        {Axis::row("N", p.rows), Axis::column("V", p.classes)});
  p.output = read_output("grad_logits", grad_logits, p, check);
  if (p.rows == 0) return;
  Call call = Backend::begin(context, check.device());
  Backend(call)
      .kernels<LossKernels>(p.input.dtype)
      .log_softmax_backward(p, log_probabilities, call);
}

}  // namespace attention_grid
