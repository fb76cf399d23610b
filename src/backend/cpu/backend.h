// The CPU back end. Each function runs the kernels of the current instruction set.
#pragma once

#include "core/call.h"
#include "problem/attention/problem.h"

namespace attention_grid::cpu {

void attention(const Problem& problem, Call& call);
void attention_backward(const Problem& problem, const Gradients& gradients, Call& call);

}  // namespace attention_grid::cpu
