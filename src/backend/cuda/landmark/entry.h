// The landmark kernels of the CUDA back end.
#pragma once

#include "problem/landmark/problem.h"

namespace attention_grid::cuda {

void landmark_attention(const LandmarkProblem& problem, Call& call);
void landmark_attention_backward(const LandmarkProblem& problem, const Gradients& gradients,
                                 Call& call);

}  // namespace attention_grid::cuda
