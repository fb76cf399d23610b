// The AFT kernels of one target.
#pragma once

#include "backend/cpu/simd/vector.h"
#include "problem/aft/problem.h"

namespace attention_grid::cpu::AG_TARGET::aft {

void forward(const AftProblem& p, Call& call);
void backward(const AftProblem& p, const AftResults& gradients, Call& call);
void decode(const AftProblem& p, const AftStates& states, Call& call);

}  // namespace attention_grid::cpu::AG_TARGET::aft
