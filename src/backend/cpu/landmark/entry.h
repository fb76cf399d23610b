// The landmark kernels of one target.
#pragma once

#include "core/call.h"
#include "problem/landmark/problem.h"

namespace attention_grid::cpu::AG_TARGET {

void choose_blocks(const LandmarkProblem& problem, const Choices& choices, Call& call);

}  // namespace attention_grid::cpu::AG_TARGET
