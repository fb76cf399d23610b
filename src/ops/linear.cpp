// Validates calls to linear attention and hands them to a back end.
#include "attention_grid/linear.h"

#include "backend/backend.h"
#include "ops/sequences.h"
#include "ops/validate.h"
#include "problem/linear/problem.h"

namespace attention_grid {
namespace {

/// Checks tensors of each shape, as inputs or as outputs.
class Shapes {
 public:
  using Use = decltype(&Checker::input);

  Shapes(const LinearProblem& p, int64_t key_heads, const Checker& check, Use use)
      : p_(p), key_heads_(key_heads), check_(check), use_(use) {}

  Strided keys(const char* name, const View& view) const {
    return with(name, view, p_.q.dtype,
                {batch(), Axis::head("Hqk", key_heads_), tokens(), width()});
  }

  Strided values(const char* name, const View& view) const {
    return with(name, view, p_.q.dtype, {batch(), heads(), tokens(), columns()});
  }

  /// These may be left out, as may the states.
  Strided gates(const char* name, const View& view, bool per_channel = false) const {
    if (!view) return {};
    return per_channel ? with(name, view, wide(), {batch(), heads(), tokens(), width()})
                       : with(name, view, wide(), {batch(), heads(), tokens()});
  }

  Strided states(const char* name, const View& view) const {
    if (!view) return {};
    const Axis sequences{"sequences", p_.sequences.count(), &Strided::batch};
    return with(name, view, wide(), {sequences, heads(), Axis::row("D", p_.head_dim), columns()});
  }

 private:
  Strided with(const char* name, const View& view, DType dtype, Axes axes) const {
    return (check_.*use_)(name, view, {dtype}, axes);
  }

  DType wide() const { return accumulator_dtype(p_.q.dtype); }
  Axis batch() const { return Axis::batch(p_.sequences.batch); }
  Axis heads() const { return Axis::head("H", p_.heads); }
  Axis tokens() const { return Axis::row("N", p_.sequences.length); }
  Axis width() const { return Axis::column("D", p_.head_dim); }
  Axis columns() const { return Axis::column("Dv", p_.value_dim); }

  const LinearProblem& p_;
  int64_t key_heads_;
  const Checker& check_;
  Use use_;
};

LinearProblem validate(const LinearInputs& in, const Checker& check) {
  LinearProblem p;
  p.q = check.input("q", in.q, kFloats,
                    {Axis::batch(), Axis::head("Hqk"), Axis::row("N"), Axis::column("D")});
  check.refuse_f64_on_cuda("q", in.q);
  const int64_t* sizes = in.q.shape;
  p.head_dim = check.within("the head dimension of q", sizes[3], 0, kMaxHeadDim);
  p.sequences = check_sequences("q", sizes[0], sizes[2], in.key_mask, in.offsets, check);
  const Shapes shapes(p, sizes[1], check, &Checker::input);
  p.k = shapes.keys("k", in.k);
  p.v = check.input(
      "v", in.v, {p.q.dtype},
      {Axis::batch(sizes[0]), Axis::head("H"), Axis::row("N", sizes[2]), Axis::column("Dv")});
  p.heads = check.within("the number of heads of v", in.v.shape[1], 0, INT32_MAX);
  p.value_dim = check.within("the head dimension of v", in.v.shape[3], 0, kMaxHeadDim);
  if (p.heads > 0) {
    if (sizes[1] == 0 || p.heads % sizes[1] != 0) {
      check.fail("v", "have a multiple of the " + std::to_string(sizes[1]) + " heads of q and k",
                 describe_shape(in.v));
    }
    p.group = static_cast<int32_t>(p.heads / sizes[1]);
  }
  check.rows("the number of rows of v", p.tokens(p.heads, 1));
  check.rows("the number of states", {p.sequences.count(), p.heads});
  p.per_channel = in.decay.rank == 4;
  p.decay = shapes.gates("decay", in.decay, p.per_channel);
  p.beta = shapes.gates("beta", in.beta);
  p.state = shapes.states("state", in.state);
  p.normalizes = in.normalize_qk;
  p.scale = checked_scale(in.scale, p.head_dim, p.q.dtype, check);
  return p;
}

bool is_empty(const LinearProblem& p) {
  return p.sequences.count() == 0 || p.heads == 0 || p.head_dim == 0 || p.value_dim == 0;
}

}  // namespace

void linear_attention(const LinearInputs& inputs, const RecurrentOutputs& outputs,
                      const Context& context) {
  const Checker check("linear_attention", inputs.q.device);
  LinearProblem p = validate(inputs, check);
  const Shapes written(p, inputs.q.shape[1], check, &Checker::output);
  p.out = written.values("out", outputs.out);
  p.next_state = written.states("the next state", outputs.state);
  if (check.shapes_only()) return;

  Call call = Backend::begin(context, check.device());
  const Backend backend(call);
  if (p.out && (p.sequences.has_gaps || is_empty(p))) {
    backend.zero(p.out, p.tokens(p.heads, p.value_dim));
  }
  if (!is_empty(p)) backend.kernels<LinearKernels>(p.q.dtype).forward(p, call);
}

void linear_attention_backward(const LinearInputs& inputs, const RecurrentOutputs& upstream,
                               const LinearGradients& gradients, const Context& context) {
  const Checker check("linear_attention_backward", inputs.q.device, Checker::Pass::backward);
  const LinearProblem p = validate(inputs, check);
  const int64_t key_heads = inputs.q.shape[1];
  const Shapes read(p, key_heads, check, &Checker::input);
  const Shapes written(p, key_heads, check, &Checker::output);
  LinearTensors g;
  g.out = read.values("the gradient of out", upstream.out);
  g.next_state = read.states("the gradient of the next state", upstream.state);
  g.q = written.keys("the gradient of q", gradients.q);
  g.k = written.keys("the gradient of k", gradients.k);
  g.v = written.values("the gradient of v", gradients.v);
  g.decay = written.gates("the gradient of decay", gradients.decay, p.per_channel);
  g.beta = written.gates("the gradient of beta", gradients.beta);
  g.state = written.states("the gradient of state", gradients.state);
  if (gradients.beta && !inputs.beta) {
    check.fail("the gradient of beta", "be left out along with its input", "a tensor");
  }

  Call call = Backend::begin(context, check.device());
  const Backend backend(call);
  const auto zero = [&](const Strided& gradient, int64_t heads, int64_t width) {
    if (gradient) backend.zero(gradient, p.tokens(heads, width));
  };
  if (p.sequences.has_gaps || is_empty(p)) {
    zero(g.q, key_heads, p.head_dim);
    zero(g.k, key_heads, p.head_dim);
    zero(g.v, p.heads, p.value_dim);
    zero(g.decay, p.heads, p.decay_width());
    zero(g.beta, p.heads, 1);
  }
  if (!is_empty(p)) backend.kernels<LinearKernels>(p.q.dtype).backward(p, g, call);
}

}  // namespace attention_grid
