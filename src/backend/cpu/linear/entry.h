// The kernels of linear attention and of the causal convolution, for one target.
#pragma once

#include "backend/cpu/simd/vector.h"
#include "problem/linear/problem.h"

namespace attention_grid::cpu::AG_TARGET::linear {

void forward(const LinearProblem& p, Call& call);
void backward(const LinearProblem& p, const LinearTensors& gradients, Call& call);
void convolve(const ConvolutionProblem& p, Call& call);
void convolve_backward(const ConvolutionProblem& p, const ConvolutionTensors& gradients,
                       Call& call);

}  // namespace attention_grid::cpu::AG_TARGET::linear
