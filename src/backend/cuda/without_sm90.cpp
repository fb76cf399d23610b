// Stands in for the Hopper kernels in a build whose architectures lack 90a.
#include "backend/cuda/hopper.h"

namespace attention_grid::cuda::sm90 {

bool supports(const Problem& /*problem*/) { return false; }
bool supports(const Problem& /*problem*/, const Gradients& /*gradients*/) { return false; }

void attention(const Problem& /*problem*/, Call& /*call*/) {}
void attention_backward(const Problem& /*problem*/, const Gradients& /*gradients*/,
                        Call& /*call*/) {}

}  // namespace attention_grid::cuda::sm90
