// Stands in for the CUDA back end in a build without it.
#include <stdexcept>

#include "attention_grid/machine.h"
#include "backend/cuda/backend.h"
#include "backend/ops.h"
#include "problem/aft/backends.h"
#include "problem/hierarchical/problem.h"
#include "problem/loss/problem.h"

namespace attention_grid {

bool built_with_cuda() { return false; }

namespace cuda {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "AttentionGrid got a CUDA tensor but was built without CUDA. Put nvcc on PATH and install it "
      "again on a machine with a GPU, or name the architectures, as in CUDAARCHS='80;90a'.");
}

}  // namespace

void* allocate(std::size_t /*bytes*/, Device /*device*/, void* /*stream*/) { refuse(); }
void release(void* /*block*/, Device /*device*/, void* /*stream*/) noexcept {}
const AftKernels& aft_kernels() { refuse(); }
const LossKernels& loss_kernels() { refuse(); }
const PortableOps& portable_ops() { refuse(); }
bool follows_key_map(const Problem& /*problem*/) { refuse(); }
double stats_unit(const Problem& /*problem*/) { refuse(); }
void landmark_attention(const LandmarkProblem& /*problem*/, Call& /*call*/) { refuse(); }
void landmark_attention_backward(const LandmarkProblem& /*problem*/, const Gradients& /*gradients*/,
                                 Call& /*call*/) {
  refuse();
}
void hierarchical_attention(const HierarchicalProblem& /*problem*/, Call& /*call*/) { refuse(); }
void hierarchical_attention_backward(const HierarchicalProblem& /*problem*/,
                                     const Gradients& /*gradients*/, Call& /*call*/) {
  refuse();
}
void choose_blocks(const LandmarkProblem& /*problem*/, const Choices& /*choices*/, Call& /*call*/) {
  refuse();
}
void attention(const Problem& /*problem*/, Call& /*call*/) { refuse(); }
void attention_backward(const Problem& /*problem*/, const Gradients& /*gradients*/,
                        Call& /*call*/) {
  refuse();
}

}  // namespace cuda
}  // namespace attention_grid
