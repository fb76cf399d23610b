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
  Arguments(const char* op, const HierarchicalInputs& inputs, const HierarchicalOutputs& outputs)
      : check(op, inputs.q.device), block_size(inputs.block_size), causal(inputs.causal) {
    plain.q = inputs.q;
    plain.k = inputs.k;
    plain.v = inputs.v;
    plain.scale = inputs.scale;
    problem = validate(plain, {outputs.out, {}, {}}, check);
    const int32_t queries = problem.plan.queries;
    const int32_t keys =
        check.within("the number of keys", problem.plan.keys, 0, hierarchical::kMaxTokens);
    check.within(causal ? "the number of queries" : "the number of queries without causal", queries,
                 causal ? 0 : keys, keys);
    if (block_size < 1) check.fail("block_size", "be at least 1", static_cast<double>(block_size));
    if (inputs.key_mask) {
      mask = check.input("key_mask", inputs.key_mask, kBoolean,
                         {Axis::batch(problem.batch), Axis::column("Nk", keys)});
    }
    if (outputs.stats) {
      problem.stats = check.output("stats", outputs.stats, {accumulator_dtype(inputs.q.dtype)},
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

  bool has_no_queries() const {
    return problem.batch == 0 || problem.heads == 0 || problem.plan.queries == 0;
  }

  Checker check;
  AttentionInputs plain;
  Problem problem;
  Strided mask;
  int64_t block_size;
  bool causal;
};

/// The same call in terms of slots, as the engine takes it.
class Pooled {
 public:
  Pooled(const Arguments& arguments, Call& call)
      : given_(arguments.problem),
        call_(call),
        ops_(portable_ops(call.device()).hierarchical_ops()),
        real_(accumulator_dtype(given_.q.dtype)),
        layout_(allocate_layout(arguments)),
        problem_(given_) {
    ops_.prepare(layout_, call);
    problem_.plan = {};
    problem_.plan.queries = layout_.queries;
    problem_.plan.keys = layout_.pyramid.slots;
    problem_.plan.spans = {layout_.spans.data, layout_.spans.batch, 0};
    problem_.plan.has_fixed_spans = arguments.causal;
    problem_.bias = layout_.bias;
    if (!arguments.causal) problem_.q = pool(layout_.means, given_.q, given_.heads, given_.width);
    problem_.k = pool(layout_.means, given_.k, given_.kv_heads, given_.width);
    problem_.v = pool(layout_.means, given_.v, given_.kv_heads, given_.value_width);
  }

  void forward(Extents stats_extents) {
    if (layout_.pyramid.causal) return back_end(call_).forward(problem_, call_);
    problem_.out = slots(given_.q.dtype, given_.heads, given_.value_width);
    if (given_.stats) {
      portable_ops(call_.device()).zero(given_.stats, stats_extents, call_);
    } else {
      problem_.stats = slots(real_, given_.heads, stats_extents.columns);
    }
    back_end(call_).forward(problem_, call_);
    ops_.share(layout_, given_.heads, problem_.stats, back_end(call_).stats_unit(problem_),
               shares(), call_);
    ops_.spread(layout_, {shares(), given_.out, problem_.out, given_.heads, given_.value_width},
                call_);
  }

  void backward(const Gradients& given) {
    Gradients gradients = given;
    gradients.k = slots(given_.q.dtype, given_.kv_heads, given_.width);
    gradients.v = slots(given_.q.dtype, given_.kv_heads, given_.value_width);
    if (!layout_.pyramid.causal) {
      gradients.q = slots(given_.q.dtype, given_.heads, given_.width);
      pool_upstream(gradients);
    }
    back_end(call_).backward(problem_, gradients, call_);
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
    // Without a mask, all sequences share their tables.
    const int64_t tables = arguments.mask ? given_.batch : 1;
    return {pyramid,
            given_.batch,
            tables,
            queries,
            arguments.mask,
            call_.allocate<int32_t>(tables),
            allocate_tensor(real_, {tables, 1, pyramid.nodes(), 3}, call_),
            allocate_tensor(real_, {tables, 1, 1, pyramid.slots}, call_),
            {call_.allocate<RowSpans>(tables * queries), tables == 1 ? 0 : queries, 0}};
  }

  Strided slots(DType dtype, int32_t heads, int64_t width) {
    return allocate_tensor(dtype, {given_.batch, heads, layout_.pyramid.slots, width}, call_);
  }

  Strided pool(const Strided& weights, const Strided& tokens, int32_t heads, int32_t width) {
    const Strided result = slots(tokens.dtype, heads, width);
    ops_.pool(layout_, {weights, tokens, result, heads, width}, call_);
    return result;
  }

  /// The weights of the joint softmax follow the engine's two columns of `stats`.
  Strided shares() const {
    Strided weights = problem_.stats;
    weights.data = static_cast<uint8_t*>(weights.data) + 2 * weights.column * size_of(real_);
    return weights;
  }

  // A logit's gradient is its probability times dout.v - dout.out. Both terms pool over a node's
  // tokens with the node's share of their softmax. The engine gets the second as the gradient of
  // its log-sum-exp, and an output of 0 so that it adds no such term of its own.
  void pool_upstream(Gradients& gradients) {
    const Extents extents = {given_.batch, given_.heads, given_.plan.queries, given_.value_width};
    const Strided dots =
        allocate_tensor(real_, {extents.batch, extents.heads, extents.rows, 1}, call_);
    ops_.negative_dots(gradients.out, given_.out, extents, dots, call_);
    gradients.lse = pool(shares(), dots, given_.heads, 1);
    gradients.out = pool(shares(), gradients.out, given_.heads, given_.value_width);
    problem_.out = allocate_tensor(given_.q.dtype, {1, 1, 1, extents.columns}, call_);
    portable_ops(call_.device()).zero(problem_.out, {1, 1, 1, extents.columns}, call_);
  }

  const Problem& given_;
  Call& call_;
  const hierarchical::Ops& ops_;
  DType real_;
  Layout layout_;
  Problem problem_;
};

}  // namespace

void hierarchical_attention(const HierarchicalInputs& inputs, const HierarchicalOutputs& outputs,
                            const Context& context) {
  const Arguments arguments("hierarchical_attention", inputs, outputs);
  if (arguments.has_no_queries()) return;
  Call call(context, inputs.q.device);
  Pooled(arguments, call).forward(arguments.stats_extents());
}

void hierarchical_attention_backward(const HierarchicalInputs& inputs,
                                     const HierarchicalOutputs& outputs,
                                     const HierarchicalGradients& gradients,
                                     const Context& context) {
  const Arguments arguments("hierarchical_attention_backward", inputs, outputs);
  if (!outputs.stats)
    arguments.check.fail("stats", "be the tensor that hierarchical_attention wrote", "none");
  const Gradients results = validate_gradients(
      arguments.plain, {gradients.out, {}, gradients.q, gradients.k, gradients.v, {}, {}, {}},
      arguments.problem, arguments.check);
  Call call(context, inputs.q.device);
  if (arguments.has_no_queries()) return zero_gradients(arguments.problem, results, call);
  Pooled(arguments, call).backward(results);
}

}  // namespace attention_grid
