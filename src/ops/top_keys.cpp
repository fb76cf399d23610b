#include "attention_grid/top_keys.h"

#include "backend/backend.h"
#include "ops/validate.h"
#include "problem/top_keys/problem.h"

namespace attention_grid {

void top_keys(const TopKeysInputs& inputs, const View& indices, const Context& context) {
  const Checker check("top_keys", inputs.q.device);
  TopKeysProblem p;
  p.q = check.input("q", inputs.q, kFloats,
                    {Axis::batch(), Axis::head("H"), Axis::row("Nq"), Axis::column("D")});
  check.refuse_f64_on_cuda("q", inputs.q);
  p.batch = check.within("the batch size of q", inputs.q.shape[0], 0, kMaxLength);
  p.heads = check.within("the number of heads of q", inputs.q.shape[1], 0, kMaxLength);
  p.queries = check.within("the length of q", inputs.q.shape[2], 0, kMaxLength);
  p.head_dim = check.within("the head dimension of q", inputs.q.shape[3], 0, kMaxHeadDim);
  const Axis batch = Axis::batch(p.batch);
  const Axis queries = Axis::row("Nq", p.queries);
  p.k = check.input("k", inputs.k, {p.q.dtype},
                    {batch, Axis::row("Nk"), Axis::column("D", p.head_dim)});
  p.keys = check.within("the length of k", inputs.k.shape[1], 0, kMaxLength);
  check.rows("B * H * max(Nq, Nk)", {p.batch, p.heads, greater(p.queries, p.keys)});
  p.weights = check.input("weights", inputs.weights, {accumulator_dtype(p.q.dtype)},
                          {batch, Axis::head("H", p.heads), queries});
  if (inputs.key_mask) {
    p.key_mask =
        check.input("key_mask", inputs.key_mask, kBoolean, {batch, Axis::column("Nk", p.keys)});
  }
  p.causal = inputs.causal;
  p.scale = checked_scale(inputs.scale, p.head_dim, p.q.dtype, check);
  p.indices =
      check.output("indices", indices, {DType::i32}, {batch, queries, Axis::column("top_k")});
  p.top_k = check.within("top_k", indices.shape[2], 0, kMaxLength);
  if (check.shapes_only() || p.batch == 0 || p.queries == 0 || p.top_k == 0) return;
  Call call = Backend::begin(context, check.device());
  Backend(call).kernels<TopKeysKernels>(p.q.dtype).top_keys(p, call);
}

}  // namespace attention_grid
