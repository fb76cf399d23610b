// Landmark attention over each query's `top_k` best blocks.
#pragma once

#include "problem/landmark/problem.h"

namespace attention_grid::landmark {

void retrieve(const LandmarkProblem& problem, int32_t top_k, Call& call);
void retrieve_backward(const LandmarkProblem& problem, int32_t top_k, const Gradients& gradients,
                       Call& call);

}  // namespace attention_grid::landmark
