#include "attention_grid/attention.h"

#include "attention_grid/accumulate.h"
#include "attention_grid/paged.h"
#include "attention_grid/quantize.h"
#include "attention_grid/tangent.h"
#include "ops/schemas/schema.h"

namespace attention_grid::schema {
namespace {

constexpr unsigned kTable = kOptional | kWidened;

Size value_dim(const Input& v) {
  return v.dtype() == DType::i8 ? v[3] - int8_value_width(0) : v[3];
}

struct Attention {
  AttentionInputs in;
  AttentionOutputs out;
  AttentionGradients grad;

  /// The optional inputs of the logits and of visibility.
  void score_inputs(Op& op) {
    op.input("bias", in.bias, grad.bias, 4, kTable | kOrAlike);
    op.input("relative_bias", in.relative_bias, grad.relative_bias, 0, kTable);
    op.input("sinks", in.sinks, grad.sinks, 0, kTable);
    op.input("mask", in.mask, 4, kOptional);
    op.input("kv_lengths", in.kv_lengths, 1, kOptional);
    op.input("alibi_slopes", in.alibi_slopes, 2, kTable);
  }

  void score_options(Op& op) {
    op.pattern(in.pattern);
    op.option("causal", in.causal);
    op.option("top_left", in.top_left);
    op.option("scale", in.scale);
    op.option("softcap", in.softcap);
  }

  void precision(Op& op) {
    std::optional<int64_t> value;
    op.option("precision", value);
    in.precision = static_cast<Precision>(value.value_or(0) != 0);
  }

  void describe(Op& op) {
    const Input q = op.input("q", in.q, grad.q, 4);
    op.input("k", in.k, grad.k, 4);
    const Input v = op.input("v", in.v, grad.v, 4);
    score_inputs(op);
    op.input("seed", in.seed, 0, kOptional);
    score_options(op);
    op.option("dropout", in.dropout);
    precision(op);
    op.result("out", out.out, grad.out, q.like(value_dim(v)));
    op.result("lse", out.lse, grad.lse, {q.accumulator(), {q[0], q[1], q[2]}},
              kOptional | kUnsaved);
    op.result("stats", out.stats, {q.accumulator(), {q[0], q[1], q[2], 2}}, kOptional);
  }
};

/// The differentiable inputs are q, k, perhaps v, and the first three of score_inputs().
std::vector<AttentionDirection> directions(const Op& op, bool has_v) {
  std::vector<AttentionDirection> all;
  for (const std::vector<View>& d : op.directions()) {
    const std::size_t bias = has_v ? 3 : 2;
    all.push_back(
        {d.at(0), d.at(1), has_v ? d.at(2) : View{}, d.at(bias), d.at(bias + 1), d.at(bias + 2)});
  }
  return all;
}

const Definition kAttention("attention", [](Op& op) {
  Attention a;
  a.describe(op);
  op.run([&](const Context& context) { attention(a.in, a.out, context); },
         [&](const Context& context) { attention_backward(a.in, a.out, a.grad, context); },
         [&](const Context& context) {
           attention_tangent(a.in, a.out, directions(op, true), {a.grad.out, a.grad.lse}, context);
         },
         [&](const Context& context) {
           attention_backward_tangent(a.in, a.out, directions(op, true)[0], a.grad, context);
         });
});

// The caller brings the results and the gradients, which hold sums in the accumulator dtype.
// Every backward call passes the true sinks.
const Definition kAccumulate("attention_accumulate", [](Op& op) {
  Attention a;
  bool first = true;
  a.describe(op);
  op.option("first", first);
  op.run([&](const Context& context) { attention_accumulate(a.in, a.out, first, context); },
         [&](const Context& context) {
           attention_accumulate_backward(a.in, a.out, a.grad, first, context, true);
         });
});

const Definition kWeights("attention_weights", [](Op& op) {
  Attention a;
  View& weights = a.out.out;
  const Input q = op.input("q", a.in.q, a.grad.q, 4);
  const Input k = op.input("k", a.in.k, a.grad.k, 4);
  a.score_inputs(op);
  a.score_options(op);
  op.result("weights", weights, a.grad.out, {q.accumulator(), {q[0], q[1], q[2], k[2]}});
  op.run(
      [&](const Context& context) { attention_weights(a.in, weights, context); },
      [&](const Context& context) { attention_weights_backward(a.in, weights, a.grad, context); },
      [&](const Context& context) {
        attention_weights_tangent(a.in, a.out.out, directions(op, false), a.grad.out, context);
      },
      [&](const Context& context) {
        attention_weights_backward_tangent(a.in, a.out.out, directions(op, false)[0], a.grad,
                                           context);
      });
});

const Definition kPaged("paged_attention", [](Op& op) {
  Attention a;
  Paging paging;
  const Input q = op.input("q", a.in.q, 4);
  const Input k = op.input("k", a.in.k, 0);
  const Input v = op.input("v", a.in.v, 0);
  op.input("page_table", paging.table, 2, kOptional);
  op.writes({k, v}, op.input("new_k", paging.new_k, 4, kOptional));
  op.input("new_v", paging.new_v, 4, kOptional);
  op.input("new_lengths", paging.new_lengths, 1, kOptional);
  a.score_inputs(op);
  a.score_options(op);
  a.precision(op);
  op.result("out", a.out.out, q.like(value_dim(v)));
  op.result("lse", a.out.lse, {q.accumulator(), {q[0], q[1], q[2]}});
  op.run([&](const Context& context) { paged_attention(a.in, paging, a.out, context); });
});

}  // namespace
}  // namespace attention_grid::schema
