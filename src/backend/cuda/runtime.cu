#include <cuda_runtime.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "attention_grid/machine.h"
#include "backend/cuda/backend.h"
#include "backend/cuda/runtime.h"

namespace attention_grid {

bool built_with_cuda() { return true; }

namespace cuda {
namespace {

constexpr int kDefaultSharedBytes = 48 * 1024;

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }

}  // namespace

void check(int status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that a later call is not blamed for it.
  throw std::runtime_error(std::string("AttentionGrid: CUDA could not ") + action + ": " +
                           cudaGetErrorString(static_cast<cudaError_t>(status)));
}

void* driver_function(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (void* function = driver == nullptr ? nullptr : dlsym(driver, name)) return function;
  throw std::runtime_error(std::string("AttentionGrid: CUDA could not load the driver: ") +
                           dlerror());
}

void* allocate(std::size_t bytes, Device device, void* stream) {
  const DeviceGuard guard(device);
  void* block = nullptr;
  check(cudaMallocAsync(&block, bytes, as_stream(stream)), "allocate scratch memory");
  return block;
}

void release(void* block, Device device, void* stream) noexcept {
  try {
    const DeviceGuard guard(device);
    cudaFreeAsync(block, as_stream(stream));
  } catch (const std::runtime_error&) {
    // A device that can no longer be selected has lost its memory, and the next call says so.
  }
}

void clear(void* data, std::size_t bytes, const Call& call) {
  if (bytes > 0) check(cudaMemsetAsync(data, 0, bytes, as_stream(call.stream())), "clear memory");
}

void launch_untyped(void (*kernel)(), void (*)(void (*)(), const void*), const void* argument,
                    Grid grid, const Call& call) {
  const void* entry = reinterpret_cast<const void*>(kernel);
  if (grid.shared_bytes > kDefaultSharedBytes) {
    check(
        cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes),
        "reserve shared memory");
  }
  void* arguments[] = {const_cast<void*>(argument)};
  check(cudaLaunchKernel(entry, static_cast<unsigned>(grid.blocks), grid.threads, arguments,
                         grid.shared_bytes, as_stream(call.stream())),
        "launch a kernel");
}

}  // namespace cuda
}  // namespace attention_grid
