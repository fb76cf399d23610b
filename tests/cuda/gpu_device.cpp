// Runs the tests on a GPU. Their tensors lie in pinned host memory, and scratch in the GPU's own.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <stdexcept>

#include "backend/cuda/backend.h"
#include "deterministic.h"
#include "support/device.h"

namespace attention_grid::test {
namespace {

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

class PoisonedScratch final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Device device) override {
    void* block = cuda::allocate(bytes, device, nullptr);
    require(cudaMemsetAsync(block, 0xFF, bytes));
    return block;
  }

  void release(void* block, Device device) noexcept override {
    cuda::release(block, device, nullptr);
  }
};

}  // namespace

Context test_context() {
  static PoisonedScratch scratch;
  return {.allocator = &scratch, .deterministic = deterministic_calls};
}

void* allocate_memory(std::size_t bytes) {
  void* block = nullptr;
  require(cudaMallocHost(&block, greater<std::size_t>(bytes, 1)));
  return block;
}

void free_memory(void* block) { cudaFreeHost(block); }
void synchronize() { require(cudaDeviceSynchronize()); }
std::vector<std::string> kernel_sets() { return {"hopper", "portable"}; }
void use_kernel_set(const std::string& name) { setenv("ATTENTIONGRID_CUDA", name.c_str(), 1); }

}  // namespace attention_grid::test
