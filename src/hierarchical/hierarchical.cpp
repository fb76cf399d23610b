#include "attention_grid/hierarchical.h"

#include "attention/passes.h"
#include "attention/validate.h"
#include "core/scratch.h"
#include "portable/ops.h"

namespace attention_grid {
namespace {

using hierarchical::Layout;
using hierarchical::Pyramid;

/// A validated call, in terms of the caller's tensors.
struct Arguments {
  Arguments(const char* op, Checker::Pass pass, const HierarchicalInputs& inputs,
            const HierarchicalOutputs& outputs)
      : check(op, inputs.q.device, pass), block_size(inputs.block_size), causal(inputs.causal) {
    plain.q = inputs.q;
    plain.k = inputs.k;
    plain.v = inputs.v;
    plain.scale = inputs.scale;
    problem = validate(plain, {outputs.out, {}, {}}, check);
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

  Checker check;
  AttentionInputs plain;
  Problem problem;
  Strided mask;
  int64_t block_size;
  bool causal;
};

Strided from(Strided tensor, int64_t row, int64_t column) {
  tensor.data =
      static_cast<uint8_t*>(tensor.data) + tensor.offset(0, 0, row, column) * size_of(tensor.dtype);
  return tensor;
}

/// The same call as the engine takes it: on slots, and without a causal rule also on tokens.
class Pooled {
 public:
  Pooled(const Arguments& arguments, Call& call)
      : given_(arguments.problem),
        call_(call),
        engine_(back_end(call)),
        ops_(portable_ops(call.device()).hierarchical_ops()),
        real_(accumulator_dtype(given_.q.dtype)),
        layout_(allocate_layout(arguments)),
        on_slots_(given_),
        on_tokens_(given_) {
    ops_.prepare(layout_, call);
    on_slots_.plan.queries = layout_.queries;
    on_slots_.plan.keys = layout_.pyramid.slots;
    on_slots_.plan.spans = {layout_.spans.data, layout_.spans.batch, 0};
    on_slots_.plan.has_fixed_spans = arguments.causal;
    on_slots_.bias = layout_.bias;
    on_tokens_.plan.spans = {layout_.token_spans.data, layout_.token_spans.batch, 0};
    on_tokens_.bias = layout_.token_bias;
    if (!arguments.causal) on_slots_.q = pool(layout_.means, given_.q, given_.heads, given_.width);
    on_slots_.k = pool(layout_.means, given_.k, given_.kv_heads, given_.width);
    on_slots_.v = pool(layout_.means, given_.v, given_.kv_heads, given_.value_width);
  }

  void forward(Extents stats_extents) {
    if (layout_.pyramid.causal) return engine_.forward(on_slots_, call_);
    if (given_.stats) {
      portable_ops(call_.device()).zero(given_.stats, stats_extents, call_);
    } else {
      on_tokens_.stats = allocate_tensor(real_, stats_extents, call_);
    }
    engine_.forward(on_tokens_, call_);
    if (layout_.pyramid.slots == 0) return;
    on_slots_.out = slots(given_.q.dtype, given_.heads, given_.value_width);
    on_slots_.stats = stats_of_slots();
    engine_.forward(on_slots_, call_);
    ops_.share(layout_, given_.heads, on_tokens_.stats, engine_.stats_unit(on_slots_), shares(),
               call_);
    ops_.spread(layout_, {shares(), given_.out, on_slots_.out, given_.heads, given_.value_width},
                call_);
  }

  void backward(const Gradients& given) {
    Gradients gradients = given;
    if (!layout_.pyramid.causal) {
      engine_.backward(on_tokens_, given, call_);
      if (layout_.pyramid.slots == 0) return;
      gradients.q = slots(given_.q.dtype, given_.heads, given_.width);
      pool_upstream(gradients);
    }
    gradients.k = slots(given_.q.dtype, given_.kv_heads, given_.width);
    gradients.v = slots(given_.q.dtype, given_.kv_heads, given_.value_width);
    engine_.backward(on_slots_, gradients, call_);
    const Strided& means = layout_.means;
    if (!layout_.pyramid.causal) {
      ops_.spread(layout_, {means, given.q, gradients.q, given_.heads, given_.width}, call_);
    }
    ops_.spread(layout_, {means, given.k, gradients.k, given_.kv_heads, given_.width}, call_);
    ops_.spread(layout_, {means, given.v, gradients.v, given_.kv_heads, given_.value_width}, call_);
  }

 private:
  Layout allocate_layout(const Arguments& arguments) {
    const Pyramid pyramid(given_.plan.keys, arguments.block_size, arguments.causal);
    const int32_t queries = arguments.causal ? given_.plan.queries : pyramid.slots;
    const int64_t tables = arguments.mask ? given_.batch : 1;
    const auto spans = [&](int64_t count) {
      return Table<RowSpans>{call_.allocate<RowSpans>(tables * count), tables == 1 ? 0 : count, 0};
    };
    const auto bias = [&](int64_t count) {
      return allocate_tensor(real_, {tables, 1, 1, count}, call_);
    };
    return {pyramid,
            given_.batch,
            tables,
            queries,
            arguments.mask,
            call_.allocate<int32_t>(tables),
            allocate_tensor(real_, {tables, 1, pyramid.nodes(), 3}, call_),
            bias(pyramid.slots),
            spans(queries),
            arguments.causal ? Table<RowSpans>{} : spans(pyramid.length),
            arguments.causal ? Strided{} : bias(pyramid.length)};
  }

  Strided slots(DType dtype, int32_t heads, int64_t width) {
    return allocate_tensor(dtype, {given_.batch, heads, layout_.pyramid.slots, width}, call_);
  }

  Strided pool(const Strided& weights, const Strided& tokens, int32_t heads, int32_t width) {
    const Strided result = slots(tokens.dtype, heads, width);
    ops_.pool(layout_, {weights, tokens, result, heads, width}, call_);
    return result;
  }

  // `stats` has a row for each node: the engine's two columns, then the weights of the joint
  // softmax.
  Strided stats_of_slots() const { return from(on_tokens_.stats, layout_.pyramid.starts[1], 0); }
  Strided shares() const { return from(on_tokens_.stats, 0, 2); }

  // A logit's gradient is its probability times dout.v - dout.out. Both terms pool over a node's
  // tokens with its share of their softmax. The engine gets the second as the gradient of its
  // log-sum-exp, and an output of 0 so that it adds no such term of its own.
  void pool_upstream(Gradients& gradients) {
    const Extents extents = {given_.batch, given_.heads, given_.plan.queries, given_.value_width};
    const Strided dots =
        allocate_tensor(real_, {extents.batch, extents.heads, extents.rows, 1}, call_);
    ops_.negative_dots(gradients.out, given_.out, extents, dots, call_);
    gradients.lse = pool(shares(), dots, given_.heads, 1);
    gradients.out = pool(shares(), gradients.out, given_.heads, given_.value_width);
    on_slots_.stats = stats_of_slots();
    on_slots_.out = allocate_tensor(given_.q.dtype, {1, 1, 1, extents.columns}, call_);
    portable_ops(call_.device()).zero(on_slots_.out, {1, 1, 1, extents.columns}, call_);
  }

  const Problem& given_;
  Call& call_;
  BackEnd engine_;
  const hierarchical::Ops& ops_;
  DType real_;
  Layout layout_;
  Problem on_slots_;
  Problem on_tokens_;
};

}  // namespace

void hierarchical_attention(const HierarchicalInputs& inputs, const HierarchicalOutputs& outputs,
                            const Context& context) {
  const Arguments arguments("hierarchical_attention", Checker::Pass::forward, inputs, outputs);
  if (has_no_queries(arguments.problem)) return;
  Call call(context, inputs.q.device);
  Pooled(arguments, call).forward(arguments.stats_extents());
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
      arguments.plain, {gradients.out, {}, gradients.q, gradients.k, gradients.v, {}, {}, {}},
      arguments.problem, arguments.check);
  Call call(context, inputs.q.device);
  if (has_no_queries(arguments.problem)) return zero_gradients(arguments.problem, results, call);
  Pooled(arguments, call).backward(results);
}

}  // namespace attention_grid
