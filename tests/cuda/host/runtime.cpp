// backend/cuda/runtime.h on the host: device memory is the heap, and a launch returns when it has
// run.
#include <cstring>
#include <memory>
#include <mutex>
#include <new>
#include <stdexcept>

#include "attention_grid/machine.h"
#include "backend/cuda/backend.h"
#include "emulated_device.h"

namespace attention_grid {

bool built_with_cuda() { return true; }

namespace cuda {
namespace {

constexpr std::align_val_t kAlignment{1024};  // That of shared memory.
constexpr int kPoison = 0xFF;                 // NaN in each floating type, and -1 as an index.

/// Whether the work was captured, and so must not run.
bool is_captured(host::Work::Kind kind, void* stream) {
  if (host::capture) host::capture({kind, stream, host::current_device()});
  return host::capture != nullptr;
}

}  // namespace

void check(int status, const char* action) {
  if (status != 0) host::fault(action);
}

void* allocate(std::size_t bytes, Device /*device*/, void* stream) {
  is_captured(host::Work::Kind::allocation, stream);
  return std::memset(operator new(bytes, kAlignment), kPoison, bytes);
}

void release(void* block, Device /*device*/, void* /*stream*/) noexcept {
  operator delete(block, kAlignment);
}

void clear(void* data, std::size_t bytes, const Call& call) {
  if (bytes > 0 && !is_captured(host::Work::Kind::clearing, call.stream()))
    std::memset(data, 0, bytes);
}

void launch_untyped(void (*kernel)(), void (*invoke)(void (*)(), const void*), const void* argument,
                    Grid grid, const Call& call) {
  if (host::current_device() != call.device().index)
    host::fault("a launch without its device current");
  if (grid.shared_bytes > host::emulated_limits.shared_bytes) {
    throw std::runtime_error("a kernel asked for more shared memory than the device has");
  }
  if (is_captured(host::Work::Kind::kernel, call.stream())) return;
  static std::mutex one_kernel_at_a_time;
  const std::lock_guard lock(one_kernel_at_a_time);
  const std::function<void()> body = [&] { invoke(kernel, argument); };
  for (unsigned block = 0; block < grid.blocks; ++block) {
    void* shared = allocate(grid.shared_bytes, {}, nullptr);
    host::run_block(block, grid.threads,
                    {static_cast<std::byte*>(shared), static_cast<std::size_t>(grid.shared_bytes)},
                    body);
    release(shared, {}, nullptr);
  }
}

}  // namespace cuda
}  // namespace attention_grid
