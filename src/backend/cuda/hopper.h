// The entry to the kernels of sm90/, which are called only on a GPU of compute capability 9.0.
#pragma once

#include "core/call.h"
#include "problem/attention/problem.h"

namespace attention_grid::cuda::sm90 {

bool supports(const Problem& problem);
bool supports(const Problem& problem, const Gradients& gradients);

void attention(const Problem& problem, Call& call);
void attention_backward(const Problem& problem, const Gradients& gradients, Call& call);

}  // namespace attention_grid::cuda::sm90
