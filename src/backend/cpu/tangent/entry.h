// The tangent kernels of one target. TangentKernels says what each does.
#pragma once

#include "problem/attention/tangent.h"

namespace attention_grid::cpu::AG_TARGET {

void add_tangent_terms(const TangentProblem& problem, const Strided& out, const Strided& lse,
                       Call& call);

/// In attention/backward.cpp, whose schedule it follows.
void attention_backward_tangent(const TangentProblem& problem, const Gradients& gradients,
                                Call& call);

}  // namespace attention_grid::cpu::AG_TARGET
