// The CUDA attention engine, which other CUDA ops call too.
#pragma once

#include "backend/backend.h"
#include "problem/attention/problem.h"

namespace attention_grid::cuda {

void attention(const Problem& problem, Call& call);
void attention_backward(const Problem& problem, const Gradients& gradients, Call& call);

}  // namespace attention_grid::cuda
