// The current device and its limits.
#include <cuda.h>
#include <cuda_runtime.h>

#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

#include "backend/cuda/runtime.h"

namespace attention_grid::cuda {
namespace {

int attribute(cudaDeviceAttr name, Device device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device.index), "query the device");
  return value;
}

/// With few multiprocessors, small shapes take the paths of large ones.
int most_multiprocessors() {
  const char* setting = std::getenv("ATTENTIONGRID_CUDA_MULTIPROCESSORS");
  if (setting == nullptr) return INT32_MAX;
  const std::string_view text = setting;
  int count = 0;
  const char* end = setting + text.size();
  if (std::from_chars(setting, end, count).ptr == end && count > 0) return count;
  throw std::invalid_argument(
      "ATTENTIONGRID_CUDA_MULTIPROCESSORS must be a positive integer, got '" + std::string(text) +
      "'");
}

}  // namespace

// A thread without a context reports device 0, and selecting that device again would create a
// context on it. So the guard puts back the context itself, or its absence.
DeviceGuard::DeviceGuard(Device device) {
  static const auto get_context = AG_DRIVER_FUNCTION(cuCtxGetCurrent);
  if (get_context(&previous_) != CUDA_SUCCESS) previous_ = nullptr;  // The driver has not started.
  check(cudaSetDevice(device.index), "select the device");
}

DeviceGuard::~DeviceGuard() {
  static const auto set_context = AG_DRIVER_FUNCTION(cuCtxSetCurrent);
  set_context(previous_);
}

DeviceLimits limits_of(Device device) {
  return {10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
              attribute(cudaDevAttrComputeCapabilityMinor, device),
          lesser(attribute(cudaDevAttrMultiProcessorCount, device), most_multiprocessors()),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)};
}

}  // namespace attention_grid::cuda
