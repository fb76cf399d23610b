#include <cstdlib>
#include <new>

#include "attention_grid/machine.h"
#include "support/device.h"
#include "support/tensor.h"

namespace attention_grid::test {

constexpr std::align_val_t kAlignment{64};

Device test_device() { return {}; }

Context test_context() {
  static PoisoningAllocator allocator;
  return {.allocator = &allocator};
}

void* allocate_memory(std::size_t bytes) { return ::operator new(bytes, kAlignment); }
void free_memory(void* block) { ::operator delete(block, kAlignment); }
void synchronize() {}
bool supports(DType /*dtype*/) { return true; }

std::vector<std::string> kernel_sets() {
  const char* forced = std::getenv("ATTENTIONGRID_ISA");
  return forced == nullptr || *forced == 0 ? available_isas() : std::vector<std::string>{forced};
}

void use_kernel_set(const std::string& name) { use_isa(name); }

}  // namespace attention_grid::test
