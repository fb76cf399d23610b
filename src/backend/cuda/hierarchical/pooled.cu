// Hierarchical attention on CUDA: whole pyramids in memory, and one or two calls of the engine.
#include "backend/cuda/backend.h"
#include "backend/cuda/hierarchical/layout.h"
#include "backend/cuda/runtime.h"
#include "core/scratch.h"
#include "problem/hierarchical/problem.h"

namespace attention_grid::cuda {
namespace {

using hierarchical::Layout;
using hierarchical::Pyramid;

Strided from(Strided tensor, int64_t row, int64_t column) {
  tensor.data =
      static_cast<uint8_t*>(tensor.data) + tensor.offset(0, 0, row, column) * size_of(tensor.dtype);
  return tensor;
}

/// The same call as the engine takes it: on slots, and without a causal rule also on tokens.
class Pooled {
 public:
  Pooled(const HierarchicalProblem& problem, Call& call)
      : given_(problem.attention),
        call_(call),
        guard_(call.device()),
        layout_(allocate_layout(problem)),
        on_slots_(given_),
        on_tokens_(given_) {
    hierarchical::prepare(layout_, call);
    on_slots_.plan.queries = layout_.queries;
    on_slots_.plan.keys = layout_.pyramid.slots;
    on_slots_.plan.spans = {layout_.spans.data, layout_.spans.batch, 0};
    on_slots_.plan.has_fixed_spans = problem.pyramid.causal;
    on_slots_.mods.bias = layout_.bias;
    on_tokens_.plan.spans = {layout_.token_spans.data, layout_.token_spans.batch, 0};
    on_tokens_.mods.bias = layout_.token_bias;
    if (!problem.pyramid.causal)
      on_slots_.q = pool(layout_.means, given_.q, given_.heads, given_.head_dim);
    on_slots_.kv.k = pool(layout_.means, given_.kv.k, given_.kv_heads, given_.head_dim);
    on_slots_.kv.v = pool(layout_.means, given_.kv.v, given_.kv_heads, given_.value_dim);
  }

  void forward() {
    if (layout_.pyramid.causal) return attention(on_slots_, call_);
    attention(on_tokens_, call_);
    if (layout_.pyramid.slots == 0) return;
    on_slots_.out = slots(given_.q.dtype, given_.heads, given_.value_dim);
    on_slots_.stats = stats_of_slots();
    attention(on_slots_, call_);
    hierarchical::share(layout_, given_.heads, on_tokens_.stats,
                        static_cast<float>(kernels<AttentionKernels>().stats_unit(on_slots_)),
                        shares(), call_);
    hierarchical::spread(
        layout_, {shares(), given_.out, on_slots_.out, given_.heads, given_.value_dim}, call_);
  }

  void backward(const Gradients& given) {
    Gradients gradients = given;
    if (!layout_.pyramid.causal) {
      attention_backward(on_tokens_, given, call_);
      if (layout_.pyramid.slots == 0) return;
      gradients.q = slots(given_.q.dtype, given_.heads, given_.head_dim);
      pool_upstream(gradients);
    }
    gradients.k = slots(given_.q.dtype, given_.kv_heads, given_.head_dim);
    gradients.v = slots(given_.q.dtype, given_.kv_heads, given_.value_dim);
    attention_backward(on_slots_, gradients, call_);
    const Strided& means = layout_.means;
    if (!layout_.pyramid.causal) {
      hierarchical::spread(layout_, {means, given.q, gradients.q, given_.heads, given_.head_dim},
                           call_);
    }
    hierarchical::spread(layout_, {means, given.k, gradients.k, given_.kv_heads, given_.head_dim},
                         call_);
    hierarchical::spread(layout_, {means, given.v, gradients.v, given_.kv_heads, given_.value_dim},
                         call_);
  }

 private:
  Layout allocate_layout(const HierarchicalProblem& problem) {
    const Pyramid& pyramid = problem.pyramid;
    const int32_t queries = problem.pyramid.causal ? given_.plan.queries : pyramid.slots;
    const int64_t tables = problem.mask ? given_.batch : 1;
    const auto spans = [&](int64_t count) {
      return Table<RowSpans>{call_.allocate<RowSpans>(tables * count), tables == 1 ? 0 : count, 0};
    };
    const auto bias = [&](int64_t count) {
      return allocate_tensor(DType::f32, {tables, 1, 1, count}, call_);
    };
    return {pyramid,
            given_.batch,
            tables,
            queries,
            problem.mask,
            call_.allocate<int32_t>(tables),
            allocate_tensor(DType::f32, {tables, 1, pyramid.nodes(), 3}, call_),
            bias(pyramid.slots),
            spans(queries),
            problem.pyramid.causal ? Table<RowSpans>{} : spans(pyramid.length),
            problem.pyramid.causal ? Strided{} : bias(pyramid.length)};
  }

  Strided slots(DType dtype, int32_t heads, int64_t width) {
    return allocate_tensor(dtype, {given_.batch, heads, layout_.pyramid.slots, width}, call_);
  }

  Strided pool(const Strided& weights, const Strided& tokens, int32_t heads, int32_t width) {
    const Strided result = slots(tokens.dtype, heads, width);
    hierarchical::pool(layout_, {weights, tokens, result, heads, width}, call_);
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
    const Extents extents = {given_.batch, given_.heads, given_.plan.queries, given_.value_dim};
    const Strided dots =
        allocate_tensor(DType::f32, {extents.batch, extents.heads, extents.rows, 1}, call_);
    hierarchical::negative_dots(gradients.out, given_.out, extents, dots, call_);
    gradients.lse = pool(shares(), dots, given_.heads, 1);
    gradients.out = pool(shares(), gradients.out, given_.heads, given_.value_dim);
    on_slots_.stats = stats_of_slots();
    on_slots_.out = allocate_tensor(given_.q.dtype, {1, 1, 1, extents.columns}, call_);
    Backend(call_).zero(on_slots_.out, {1, 1, 1, extents.columns});
  }

  const Problem& given_;
  Call& call_;
  DeviceGuard guard_;
  Layout layout_;
  Problem on_slots_;
  Problem on_tokens_;
};

// Named, since nvcc mistranslates a lambda inside an explicit specialisation.
void run_forward(const HierarchicalProblem& p, Call& call) { Pooled(p, call).forward(); }

void run_backward(const HierarchicalProblem& p, const Gradients& g, Call& call) {
  Pooled(p, call).backward(g);
}

}  // namespace

template <>
HierarchicalKernels kernels() {
  return {run_forward, run_backward};
}

}  // namespace attention_grid::cuda
