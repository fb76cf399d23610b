// The entries of the CUDA attention kernels.
#pragma once

#include "backend/backend.h"
#include "problem/attention/problem.h"
#include "problem/landmark/problem.h"

namespace attention_grid::cuda {

/// These choose between the two families below. Other CUDA ops call them too.
void attention(const Problem& problem, Call& call);
void attention_backward(const Problem& problem, const Gradients& gradients, Call& call);

void landmark_attention(const LandmarkProblem& problem, Call& call);
void landmark_attention_backward(const LandmarkProblem& problem, const Gradients& gradients,
                                 Call& call);

/// The portable kernels, for compute capability 8.0 and later. They serve every problem.
namespace sm80 {

/// Whether so few queries read each key that memory, not arithmetic, limits the call.
bool is_decoding(const Problem& problem);

void attention(const Problem& problem, Call& call);
void attention_backward(const Problem& problem, const Gradients& gradients, Call& call);

}  // namespace sm80

/// The Hopper kernels, which are called only on a GPU of compute capability 9.0.
namespace sm90 {

bool supports(const Problem& problem);
bool supports(const Problem& problem, const Gradients& gradients);

void attention(const Problem& problem, Call& call);
void attention_backward(const Problem& problem, const Gradients& gradients, Call& call);

}  // namespace sm90
}  // namespace attention_grid::cuda
