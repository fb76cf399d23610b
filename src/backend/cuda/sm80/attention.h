// The portable kernels, for compute capability 8.0 and later. They serve every problem.
#pragma once

#include "core/call.h"
#include "problem/attention/problem.h"

namespace attention_grid::cuda::sm80 {

/// Whether so few queries read each key that memory, not arithmetic, limits the call.
bool is_decoding(const Problem& problem);

void attention(const Problem& problem, Call& call);
void attention_backward(const Problem& problem, const Gradients& gradients, Call& call);

}  // namespace attention_grid::cuda::sm80
