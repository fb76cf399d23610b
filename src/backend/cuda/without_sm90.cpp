// Stands in for the Hopper kernels in a build whose architectures lack 90a.
#include <stdexcept>

#include "backend/cuda/backend.h"

namespace attention_grid::cuda::sm90 {

bool supports(const Problem& /*problem*/) {
  throw std::runtime_error(
      "AttentionGrid: ATTENTIONGRID_CUDA=hopper needs the Hopper kernels, which this build lacks. "
      "Build with CUDAARCHS=90a.");
}

bool supports(const Problem& problem, const Gradients& /*gradients*/) { return supports(problem); }

void attention(const Problem& /*problem*/, Call& /*call*/) {}
void attention_backward(const Problem& /*problem*/, const Gradients& /*gradients*/,
                        Call& /*call*/) {}

}  // namespace attention_grid::cuda::sm90
