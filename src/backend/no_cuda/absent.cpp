// Stands in for the CUDA runtime in a build without it.
#include <stdexcept>

#include "attention_grid/machine.h"
#include "backend/backend.h"

namespace attention_grid {

bool built_with_cuda() { return false; }

void cuda::refuse() {
  throw std::runtime_error(
      "AttentionGrid got a CUDA tensor but was built without CUDA. Put nvcc on PATH and install it "
      "again on a machine with a GPU, or name the architectures, as in CUDAARCHS='80;90a'.");
}

void* cuda::allocate(std::size_t /*bytes*/, Device /*device*/, void* /*stream*/) { refuse(); }
void cuda::release(void* /*block*/, Device /*device*/, void* /*stream*/) noexcept {}

}  // namespace attention_grid
