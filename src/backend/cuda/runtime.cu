#include <cuda_runtime.h>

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

int attribute(cudaDeviceAttr name, Device device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device.index), "query the device");
  return value;
}

}  // namespace

void check(int status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that a later call is not blamed for it.
  throw std::runtime_error(std::string("AttentionGrid: CUDA could not ") + action + ": " +
                           cudaGetErrorString(static_cast<cudaError_t>(status)));
}

DeviceGuard::DeviceGuard(Device device) : current_(device.index) {
  check(cudaGetDevice(&previous_), "find the current device");
  // Also binds the context on a thread that has made no CUDA call yet.
  check(cudaSetDevice(current_), "select the device");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != current_) cudaSetDevice(previous_);
}

DeviceLimits limits_of(Device device) {
  return {10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
              attribute(cudaDevAttrComputeCapabilityMinor, device),
          attribute(cudaDevAttrMultiProcessorCount, device),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)};
}

void* allocate(std::size_t bytes, Device device, void* stream) {
  const DeviceGuard guard(device);
  void* block = nullptr;
  check(cudaMallocAsync(&block, bytes, as_stream(stream)), "allocate scratch memory");
  return block;
}

void release(void* block, Device device, void* stream) noexcept {
  int previous = device.index;
  cudaGetDevice(&previous);
  cudaSetDevice(device.index);
  cudaFreeAsync(block, as_stream(stream));
  cudaSetDevice(previous);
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
