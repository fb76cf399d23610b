// What the kernels of linear attention and of the causal convolution are given.
#pragma once

#include "core/call.h"
#include "problem/linear/sequences.h"

namespace attention_grid {

/// Added to the sum of squares under `normalize_qk`.
inline constexpr double kNormEpsilon = 1e-6;

/// The tensors of a call, or their gradients. States have the axes [sequence, head, key channel,
/// value column], and the others [batch, head, token, channel].
struct LinearTensors {
  Strided q;
  Strided k;
  Strided v;
  Strided decay;
  Strided beta;
  Strided state;
  Strided out;
  Strided next_state;
};

/// It has at least one sequence, head, channel and column.
struct LinearProblem : LinearTensors {
  Sequences sequences;
  int32_t heads = 0;
  int32_t group = 1;  ///< Heads that share q and k.
  int32_t head_dim = 0;
  int32_t value_dim = 0;
  bool per_channel = false;  ///< Of the decay.
  bool normalizes = false;
  double scale = 1;

  AG_INLINE int32_t decay_width() const { return per_channel ? head_dim : 1; }

  AG_INLINE Extents tokens(int64_t head_count, int64_t width) const {
    return {sequences.batch, head_count, sequences.length, width};
  }
};

inline constexpr int32_t kMostTaps = 16;

/// The tensors of a call, or their gradients. The channels are the columns of each, and the rows
/// are tokens or taps.
struct ConvolutionTensors {
  Strided x;
  Strided weight;
  Strided bias;
  Strided state;
  Strided out;
  Strided next_state;
};

/// It has at least one sequence and channel.
struct ConvolutionProblem : ConvolutionTensors {
  Sequences sequences;
  int32_t channels = 0;
  int32_t taps = 1;
  bool silu = false;
};

struct LinearKernels {
  void (*forward)(const LinearProblem&, Call&);
  void (*backward)(const LinearProblem&, const LinearTensors& gradients, Call&);
};

struct ConvolutionKernels {
  void (*forward)(const ConvolutionProblem&, Call&);
  void (*backward)(const ConvolutionProblem&, const ConvolutionTensors& gradients, Call&);
};

}  // namespace attention_grid
