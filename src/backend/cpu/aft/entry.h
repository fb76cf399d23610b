// The AFT kernels of one target.
#pragma once

#include "backend/cpu/simd/vector.h"
#include "problem/aft/backends.h"

namespace attention_grid::cpu::AG_TARGET::aft {

void forward(const AftProblem& p, Call& call);
void backward(const AftProblem& p, const AftResults& gradients, Call& call);
void decode(const AftProblem& p, const AftStates& states, Call& call);

#ifdef AG_PAIRS
inline constexpr const AftKernels* kKernels = nullptr;
#else
inline constexpr AftKernels kEntries = {forward, backward, decode};
inline constexpr const AftKernels* kKernels = &kEntries;
#endif

}  // namespace attention_grid::cpu::AG_TARGET::aft
