// Validates calls to the causal convolution and hands them to a back end.
#include "attention_grid/linear.h"
#include "backend/backend.h"
#include "ops/sequences.h"
#include "plan/plan.h"
#include "problem/linear/problem.h"

namespace attention_grid {
namespace {

/// The axes of the tensors of a problem.
struct ConvolutionAxes {
  Axis batch;
  Axis tokens;
  Axis channels;
  Axis taps;
  Axis sequences;
  Axis history;

  explicit ConvolutionAxes(const ConvolutionProblem& p)
      : batch(Axis::batch(p.sequences.batch)),
        tokens(Axis::row("N", p.sequences.length)),
        channels(Axis::column("C", p.channels)),
        taps(Axis::row("W", p.taps)),
        sequences{"sequences", p.sequences.count(), &Strided::batch},
        history(Axis::row("W-1", p.taps - 1)) {}
};

ConvolutionProblem validate(const ConvolutionInputs& in, const Checker& check) {
  ConvolutionProblem p;
  p.x = check.input("x", in.x, kFloats, {Axis::batch(), Axis::row("N"), Axis::column("C")});
  check.refuse_f64_on_cuda("x", in.x);
  p.channels = check.within("the width of x", in.x.shape[2], 0, kMaxLength);
  p.sequences = check_sequences("x", in.x.shape[0], in.x.shape[1], in.key_mask, in.offsets, check);
  const DTypes wide = {accumulator_dtype(p.x.dtype)};
  p.weight =
      check.input("weight", in.weight, wide, {Axis::column("C", p.channels), Axis::row("W")});
  p.taps = check.within("the number of taps of weight", in.weight.shape[1], 1, kMostTaps);
  const ConvolutionAxes a(p);
  if (in.bias) p.bias = check.input("bias", in.bias, wide, {a.channels});
  if (in.state) {
    p.state = check.input("state", in.state, {p.x.dtype}, {a.sequences, a.history, a.channels});
  }
  p.silu = in.silu;
  return p;
}

bool is_empty(const ConvolutionProblem& p) { return p.sequences.count() == 0 || p.channels == 0; }

Extents tokens_of(const ConvolutionProblem& p) {
  return {p.sequences.batch, 1, p.sequences.length, p.channels};
}

}  // namespace

void causal_conv1d(const ConvolutionInputs& inputs, const RecurrentOutputs& outputs,
                   const Context& context) {
  const Checker check("causal_conv1d", inputs.x.device);
  ConvolutionProblem p = validate(inputs, check);
  const ConvolutionAxes a(p);
  const DTypes same = {p.x.dtype};
  p.out = check.output("out", outputs.out, same, {a.batch, a.tokens, a.channels});
  if (outputs.state) {
    p.next_state =
        check.output("the next state", outputs.state, same, {a.sequences, a.history, a.channels});
  }
  if (check.shapes_only()) return;

  Call call = Backend::begin(context, check.device());
  const Backend backend(call);
  if (p.out && p.sequences.has_gaps) backend.zero(p.out, tokens_of(p));
  if (!is_empty(p)) backend.kernels<ConvolutionKernels>(p.x.dtype).forward(p, call);
}

void causal_conv1d_backward(const ConvolutionInputs& inputs, const RecurrentOutputs& upstream,
                            const ConvolutionGradients& gradients, const Context& context) {
  const Checker check("causal_conv1d_backward", inputs.x.device, Checker::Pass::backward);
  const ConvolutionProblem p = validate(inputs, check);
  const ConvolutionAxes a(p);
  const DTypes same = {p.x.dtype};
  const DTypes wide = {p.weight.dtype};
  const Axes tokens = {a.batch, a.tokens, a.channels};
  const Axes states = {a.sequences, a.history, a.channels};
  ConvolutionTensors g;
  g.out = check.input("the gradient of out", upstream.out, same, tokens);
  if (upstream.state) {
    g.next_state = check.input("the gradient of the next state", upstream.state, same, states);
  }
  g.x = check.output("the gradient of x", gradients.x, same, tokens);
  g.weight = check.output("the gradient of weight", gradients.weight, wide, {a.channels, a.taps});
  if (gradients.bias) {
    g.bias = check.output("the gradient of bias", gradients.bias, wide, {a.channels});
  }
  if (gradients.state) {
    g.state = check.output("the gradient of state", gradients.state, same, states);
  }

  Call call = Backend::begin(context, check.device());
  const Backend backend(call);
  if (g.x && p.sequences.has_gaps) backend.zero(g.x, tokens_of(p));
  if (!is_empty(p)) return backend.kernels<ConvolutionKernels>(p.x.dtype).backward(p, g, call);
  if (g.weight) backend.zero(g.weight, {1, 1, p.taps, p.channels});
  if (g.bias) backend.zero(g.bias, {1, 1, 1, p.channels});
}

}  // namespace attention_grid
