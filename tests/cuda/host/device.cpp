// Runs the tests on the host layer.
#include "support/device.h"

#include "cuda/backend.h"
#include "deterministic.h"

namespace attention_grid::test {

Context test_context() { return {.deterministic = deterministic_calls}; }
void* allocate_memory(std::size_t bytes) { return cuda::allocate(bytes, test_device(), nullptr); }
void free_memory(void* block) { cuda::release(block, test_device(), nullptr); }
void synchronize() {}
std::vector<std::string> kernel_sets() { return {"portable"}; }
void use_kernel_set(const std::string& /*name*/) {}

}  // namespace attention_grid::test
