// Validates calls to AFT and hands them to a back end.
#include "attention_grid/aft.h"

#include "backend/backend.h"
#include "core/check.h"
#include "plan/plan.h"
#include "problem/aft/problem.h"

namespace attention_grid {
namespace {

// A token's index, with a reach added on both sides, still fits 32 bits.
constexpr int32_t kMaxSize = 1 << 28;

const View& weights_of(const AftInputs& inputs) {
  if (inputs.bias) return inputs.bias;
  return inputs.band ? inputs.band : inputs.kernel;
}

/// Checks the bias, band or kernel, or with `as_output` its gradient.
Strided check_weights(const char* name, const View& view, bool as_output, const AftProblem& p,
                      const View& like, const Checker& check) {
  const DTypes dtypes = {accumulator_dtype(p.q.dtype)};
  const auto with = [&](Axes axes) {
    return as_output ? check.output(name, view, dtypes, axes)
                     : check.input(name, view, dtypes, axes);
  };
  const auto size = [&](int axis) { return as_output ? like.shape[axis] : Axis::kAny; };
  if (p.form == AftForm::dense) {
    const Axis rows = Axis::row("T", p.length);
    const Axis columns = Axis::column("T", p.length);
    return like.rank == 3 ? with({Axis::batch(p.batch), rows, columns}) : with({rows, columns});
  }
  if (p.form == AftForm::band) {
    const bool shared = like.rank >= 2 && like.rank <= 3 && like.shape[like.rank - 2] == 1;
    const Axis rows = Axis::row("T", shared ? 1 : p.length);
    const Axis columns = Axis::column("2s-1", size(like.rank == 3 ? 2 : 1));
    Strided band =
        like.rank == 3 ? with({Axis::batch(p.batch), rows, columns}) : with({rows, columns});
    if (shared) band.row = 0;
    return band;
  }
  const Axis heads = Axis::head("H", size(0));
  return like.rank == 3 ? with({heads, Axis::row("Y", size(1)), Axis::column("X", size(2))})
                        : with({heads, Axis::column("X", size(1))});
}

int32_t radius(const char* name, int64_t size, const View& view, const Checker& check) {
  if (size % 2 == 0 || size > kMaxSize) {
    check.fail(name, "have an odd number of taps, below 2^28", describe_shape(view));
  }
  return static_cast<int32_t>(size / 2);
}

void read_kernel(const AftInputs& inputs, AftProblem& p, const Checker& check) {
  const View& kernel = inputs.kernel;
  const int64_t heads = kernel.shape[0];
  const int64_t taps = kernel.shape[kernel.rank - 1];
  if (heads == 0 || p.channels % heads != 0) {
    check.fail("kernel", "have a number of heads that divides C=" + std::to_string(p.channels),
               describe_shape(kernel));
  }
  p.head_dim = static_cast<int32_t>(p.channels / heads);
  p.weight_extents = {1, heads, kernel.rank == 3 ? kernel.shape[1] : 1, taps};
  p.origin = p.causal ? check.within("the kernel's size", taps, 1, kMaxSize) - 1
                      : radius("kernel", taps, kernel, check);
  if (kernel.rank == 2) return;

  if (p.causal) check.fail("kernel", "be [H, X] when causal", describe_shape(kernel));
  p.lines = radius("kernel", kernel.shape[1], kernel, check);
  if (p.length == 0) return;
  p.line = check.within("image_width", inputs.image_width, 1, p.length);
  if (p.length % p.line != 0) {
    check.fail("image_width", "divide T=" + std::to_string(p.length), p.line);
  }
  p.lines = lesser(p.lines, p.length / p.line - 1);
}

void read_weights(const AftInputs& inputs, AftProblem& p, const Checker& check) {
  const View& view = weights_of(inputs);
  if (inputs.image_width != 0 && inputs.kernel.rank != 3) {
    check.fail("image_width", "be 0 without a kernel [H, Y, X]",
               static_cast<double>(inputs.image_width));
  }
  if (!view) return;
  if ((inputs.bias && inputs.band) || (inputs.kernel && &view != &inputs.kernel)) {
    check.fail("bias, band and kernel", "be given one at a time", "several");
  }
  if (inputs.bias) {
    p.form = AftForm::dense;
    p.weights = check_weights("bias", view, false, p, view, check);
    p.weight_extents = {view.rank == 3 ? p.batch : 1, 1, p.length, p.length};
  } else if (inputs.band) {
    p.form = AftForm::band;
    p.weights = check_weights("band", view, false, p, view, check);
    const int64_t* sizes = view.shape + view.rank - 2;
    p.weight_extents = {view.rank == 3 ? p.batch : 1, 1, sizes[0], sizes[1]};
    p.origin = radius("band", sizes[1], view, check);
  } else {
    p.form = AftForm::kernel;
    p.weights = check_weights("kernel", view, false, p, view, check);
    read_kernel(inputs, p, check);
  }
  p.left = lesser(inputs.bias ? p.length : p.origin, greater(p.line - 1, 0));
  p.right = p.causal ? 0 : p.left;
}

/// The axes of q, k, v and their like.
struct TokenAxes {
  Axis batch;
  Axis tokens;
  Axis channels;
  Axis keys;

  explicit TokenAxes(const AftProblem& p)
      : batch(Axis::batch(p.batch)),
        tokens(Axis::row("T", p.length)),
        channels(Axis::column("C", p.channels)),
        keys(p.form == AftForm::kernel ? Axis::column("H", p.weight_extents.heads) : channels) {}
};

AftProblem validate(const AftInputs& inputs, const AftOutputs& outputs, const Checker& check) {
  AftProblem p;
  p.q = check.input("q", inputs.q, kFloats, {Axis::batch(), Axis::row("T"), Axis::column("C")});
  check.refuse_f64_on_cuda("q", inputs.q);
  p.batch = check.within("the batch size of q", inputs.q.shape[0], 0, kMaxLength);
  p.line = p.length = check.within("the length of q", inputs.q.shape[1], 0, kMaxSize);
  p.channels = check.within("the width of q", inputs.q.shape[2], 0, kMaxSize);
  p.causal = inputs.causal;
  read_weights(inputs, p, check);

  const DTypes same = {p.q.dtype};
  const auto [batch, tokens, channels, keys] = TokenAxes(p);
  p.k = check.input("k", inputs.k, same, {batch, tokens, keys});
  p.v = check.input("v", inputs.v, same, {batch, tokens, channels});
  if (inputs.key_mask) {
    p.key_mask = check.broadcast("key_mask", inputs.key_mask, kBoolean, {batch, tokens});
  }
  p.out = check.result("out", outputs.out, same, {batch, tokens, channels});
  if (outputs.stats) {
    p.row_max = check.result(
        "stats", outputs.stats, {accumulator_dtype(p.q.dtype)},
        {batch, Axis::head("parts", 2), p.uniform() ? Axis::row("T", 1) : tokens, channels});
    if (p.uniform()) p.row_max.row = 0;
    p.scale = p.row_max;
    if (p.row_max)
      p.scale.data = static_cast<char*>(p.row_max.data) + p.row_max.head * size_of(p.row_max.dtype);
  }
  return p;
}

bool is_empty(const AftProblem& p) { return p.batch == 0 || p.length == 0 || p.channels == 0; }

}  // namespace

void aft(const AftInputs& inputs, const AftOutputs& outputs, const Context& context) {
  const Checker check("aft", inputs.q.device);
  const AftProblem p = validate(inputs, outputs, check);
  if (check.shapes_only() || is_empty(p)) return;
  Call call = Backend::begin(context, check.device());
  Backend(call).kernels<AftKernels>(p.q.dtype).forward(p, call);
}

void aft_backward(const AftInputs& inputs, const AftOutputs& outputs, const AftGradients& gradients,
                  const Context& context) {
  const Checker check("aft_backward", inputs.q.device, Checker::Pass::backward);
  const AftProblem p = validate(inputs, outputs, check);
  if (!outputs.stats) check.fail("stats", "be the tensor that aft wrote", "none");

  const DTypes same = {p.q.dtype};
  const auto [batch, tokens, channels, keys] = TokenAxes(p);
  AftResults results;
  results.out = check.input("the gradient of out", gradients.out, same, {batch, tokens, channels});
  results.q = check.output("the gradient of q", gradients.q, same, {batch, tokens, channels});
  results.k = check.output("the gradient of k", gradients.k, same, {batch, tokens, keys});
  results.v = check.output("the gradient of v", gradients.v, same, {batch, tokens, channels});
  if (gradients.weights) {
    if (!weights_of(inputs))
      check.fail("the gradient of the weights", "be left out with no weights", "a tensor");
    results.weights = check_weights("the gradient of the weights", gradients.weights, true, p,
                                    weights_of(inputs), check);
  }

  Call call = Backend::begin(context, check.device());
  if (!is_empty(p)) return Backend(call).kernels<AftKernels>(p.q.dtype).backward(p, results, call);
  if (results.weights) Backend(call).zero(results.weights, p.weight_extents);
  Backend(call).zero(results.k, {p.batch, 1, p.length, keys.size});
}

void aft_decode(const AftInputs& inputs, const View& state, const View& out, const View& next_state,
                const Context& context) {
  const Checker check("aft_decode", inputs.q.device);
  if (inputs.bias || inputs.kernel) check.fail("bias and kernel", "be left out", "a tensor");
  if (!inputs.causal) check.fail("causal", "be true", "false");
  const AftProblem p = validate(inputs, {out, {}}, check);

  const DTypes wide = {accumulator_dtype(p.q.dtype)};
  const Axes axes = {Axis::batch(p.batch),
                     Axis::row("2s+3", AftStates::kSumRows + 2 * p.origin + AftStates::kRestRows),
                     Axis::column("C", p.channels)};
  AftStates states;
  if (state) states.state = check.input("state", state, wide, axes);
  states.next = check.output("next_state", next_state, wide, axes);
  if (check.shapes_only() || p.batch == 0 || p.channels == 0) return;
  Call call = Backend::begin(context, check.device());
  Backend(call).kernels<AftKernels>(p.q.dtype).decode(p, states, call);
}

}  // namespace attention_grid
