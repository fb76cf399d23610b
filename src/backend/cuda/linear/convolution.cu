// The causal convolution. A thread takes one channel along the tokens, with the last few in its
// registers.
#include <cmath>

#include "backend/backend.h"
#include "backend/cuda/runtime.h"
#include "core/reals.h"
#include "problem/linear/problem.h"

namespace attention_grid::cuda {
namespace {

/// A value for each tap, from the current token backwards. Only fixed indices keep it in registers.
struct Taps {
  float at[kMostTaps] = {};

  AG_DEVICE void push(float value) {
    AG_UNROLL
    for (int i = kMostTaps - 1; i > 0; --i) at[i] = at[i - 1];
    at[0] = value;
  }

  AG_DEVICE float get(int index) const {
    float value = 0;
    AG_UNROLL
    for (int i = 0; i < kMostTaps; ++i) value = i == index ? at[i] : value;
    return value;
  }
};

AG_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

/// One channel of a problem.
struct Channel {
  const ConvolutionProblem& p;
  int64_t c;
  Taps weights;
  float bias;
  Taps inputs;

  AG_DEVICE Channel(const ConvolutionProblem& p, int64_t c) : p(p), c(c), bias(read(p.bias, 0, 0)) {
    for (int i = 0; i < p.taps; ++i) weights.push(read(p.weight, 0, i));
  }

  AG_DEVICE float read(const Strided& x, int64_t b, int32_t row) const {
    return x ? load_real<float>(x, x.offset(b, 0, row, c)) : 0;
  }

  AG_DEVICE void write(const Strided& x, int64_t b, int32_t row, float value) const {
    if (x) store_real(x, x.offset(b, 0, row, c), value);
  }

  AG_DEVICE void start(const Sequence& s) {
    for (int i = 0; i < p.taps - 1; ++i) inputs.push(read(p.state, s.index, i));
  }

  /// Takes a token, and returns its result before the activation.
  AG_DEVICE float take(const Sequence& s, int32_t t) {
    inputs.push(read(p.x, s.b, t));
    float sum = bias;
    AG_UNROLL
    for (int i = kMostTaps - 1; i >= 0; --i) {
      if (i < p.taps) sum = fmaf(weights.at[i], inputs.at[i], sum);
    }
    return sum;
  }
};

struct Forward {
  ConvolutionProblem p;

  AG_DEVICE void operator()(int64_t index, int64_t c) const {
    const Sequence s = p.sequences[index];
    Channel channel(p, c);
    channel.start(s);
    for (int32_t t = s.begin; t < s.end; ++t) {
      if (!p.sequences.is_visible(s.b, t)) continue;
      const float z = channel.take(s, t);
      channel.write(p.out, s.b, t, p.silu ? z * sigmoid(z) : z);
    }
    for (int i = 0; i < p.taps - 1; ++i) {
      channel.write(p.next_state, index, i, channel.inputs.get(p.taps - 2 - i));
    }
  }
};

/// A token's gradient is whole when it leaves the last tap. A thread takes all sequences, so that
/// the gradients of the weights need no atomic sums.
struct Backward {
  ConvolutionProblem p;
  ConvolutionTensors g;

  /// Where the oldest of the taps came from. Before the sequence come the rows of the state.
  AG_DEVICE void retire(const Channel& channel, const Sequence& s, int32_t& oldest,
                        float gradient) const {
    while (oldest >= s.begin && !p.sequences.is_visible(s.b, oldest)) ++oldest;
    if (oldest < s.begin) {
      channel.write(g.state, s.index, oldest - s.begin + p.taps - 1, gradient);
    } else {
      channel.write(g.x, s.b, oldest, gradient);
    }
    ++oldest;
  }

  AG_DEVICE void operator()(int64_t c) const {
    Channel channel(p, c);
    Taps d_weights;
    float d_bias = 0;
    for (int64_t index = 0; index < p.sequences.count(); ++index) {
      const Sequence s = p.sequences[index];
      channel.start(s);
      Taps d_inputs;
      int32_t oldest = s.begin - (p.taps - 1);
      for (int32_t t = s.begin; t < s.end; ++t) {
        if (!p.sequences.is_visible(s.b, t)) continue;
        const float z = channel.take(s, t);
        const float gate = sigmoid(z);
        const float dz = channel.read(g.out, s.b, t) * (p.silu ? gate * fmaf(z, 1 - gate, 1) : 1);
        d_bias += dz;
        d_inputs.push(0);
        AG_UNROLL
        for (int i = 0; i < kMostTaps; ++i) {
          d_weights.at[i] = fmaf(dz, channel.inputs.at[i], d_weights.at[i]);
          d_inputs.at[i] = fmaf(dz, channel.weights.at[i], d_inputs.at[i]);
        }
        retire(channel, s, oldest, d_inputs.get(p.taps - 1));
      }
      for (int i = 0; i < p.taps - 1; ++i) {
        retire(channel, s, oldest,
               d_inputs.get(p.taps - 2 - i) + channel.read(g.next_state, index, i));
      }
    }
    for (int i = 0; i < p.taps; ++i) channel.write(g.weight, 0, i, d_weights.get(p.taps - 1 - i));
    channel.write(g.bias, 0, 0, d_bias);
  }
};

void forward(const ConvolutionProblem& p, Call& call) {
  const DeviceGuard guard(call.device());
  for_each_cell(p.sequences.count(), p.channels, call, Forward{p});
}

void backward(const ConvolutionProblem& p, const ConvolutionTensors& gradients, Call& call) {
  const DeviceGuard guard(call.device());
  for_each(p.channels, call, Backward{p, gradients});
}

}  // namespace

template <>
ConvolutionKernels kernels() {
  return {forward, backward};
}

}  // namespace attention_grid::cuda
