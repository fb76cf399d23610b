// Runs the tests on the host layer.
#include "support/device.h"

#include <cstdlib>

#include "backend/cuda/backend.h"
#include "deterministic.h"
#include "emulated_device.h"

namespace attention_grid::test {

Context test_context() { return {.deterministic = deterministic_calls}; }
void* allocate_memory(std::size_t bytes) { return cuda::allocate(bytes, test_device(), nullptr); }
void free_memory(void* block) { cuda::release(block, test_device(), nullptr); }
void synchronize() {}

/// One set for each run of the program, as the environment chooses.
std::vector<std::string> kernel_sets() {
  const char* choice = std::getenv("ATTENTIONGRID_CUDA");
  return {choice != nullptr ? choice : "portable"};
}

void use_kernel_set(const std::string& name) {
  if (name != "hopper") return;
  cuda::host::emulated_limits.capability = 90;
  cuda::host::emulated_limits.shared_bytes = 227 * 1024;
}

}  // namespace attention_grid::test
