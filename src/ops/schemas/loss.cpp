#include "attention_grid/loss.h"

#include "ops/schemas/schema.h"

namespace attention_grid::schema {
namespace {

const Definition kCrossEntropy("cross_entropy", [](Op& op) {
  CrossEntropy in;
  CrossEntropyResults out;
  const Input logits = op.input("logits", in.logits, 2);
  op.input("targets", in.targets, 1);
  op.input("weights", in.weights, 1, kOptional | kWidened);
  op.input("class_weight", in.class_weight, 0, kOptional | kWidened);
  op.option("ignore_index", in.ignore_index);
  op.option("label_smoothing", in.label_smoothing);
  op.option("softcap", in.softcap);
  op.result("losses", out.losses, {logits.accumulator(), {logits[0]}}, kOptional);
  op.result("gradient", out.gradient, logits.like(), kOptional);
  op.result("predictions", out.predictions, {DType::i32, {logits[0]}}, kOptional);
  op.run([&](const Context& context) { cross_entropy(in, out, context); });
});

const Definition kLogSoftmax("log_softmax", [](Op& op) {
  View logits, out, grad_logits, grad_out;
  const Input x = op.input("logits", logits, grad_logits, 2, kUnsaved);
  op.result("out", out, grad_out, x.like());
  op.run(
      [&](const Context& context) { log_softmax(logits, out, context); },
      [&](const Context& context) { log_softmax_backward(out, grad_out, grad_logits, context); });
});

}  // namespace
}  // namespace attention_grid::schema
