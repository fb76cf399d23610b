// Contexts, attributes and tensor maps, as the driver's manual describes them.
#include <bit>
#include <map>
#include <mutex>
#include <string>

#include "backend/cuda/ptx/tma.h"
#include "cuda.h"
#include "cuda_runtime.h"
#include "emulated_device.h"

namespace host = attention_grid::cuda::host;

// NOLINTBEGIN(readability-identifier-naming): CUDA's own names.
struct CUctx_st {
  int device;
};

namespace {

std::mutex contexts_lock;
std::map<int, CUctx_st> primary_contexts;
thread_local CUcontext current_context = nullptr;

}  // namespace

/// Since CUDA 12 this creates the device's primary context.
int cudaSetDevice(int device) {
  const std::lock_guard lock(contexts_lock);
  current_context = &primary_contexts.try_emplace(device, CUctx_st{device}).first->second;
  return 0;
}

int cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int /*device*/) {
  const auto [capability, multiprocessors, shared_bytes] = host::emulated_limits;
  *value = std::array{capability / 10, capability % 10, multiprocessors, shared_bytes}.at(name);
  return 0;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current_context = context;
  return CUDA_SUCCESS;
}

/// The manual has each stride span the axes before it. Drivers take the axes in any order, as
/// [B, N, H, D] needs, so only a stride of 0, which no order allows, is refused for that.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, TensorMapOption /*type*/, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                TensorMapOption /*interleave*/, TensorMapOption /*swizzle*/,
                                TensorMapOption /*promotion*/, TensorMapOption /*fill*/) {
  bool valid = rank == 4 && reinterpret_cast<uintptr_t>(data) % 16 == 0 && box[0] == 64;
  for (cuuint32_t axis = 0; valid && axis < rank; ++axis) {
    const cuuint64_t stride = axis == 0 ? 16 : strides[axis - 1];
    valid = sizes[axis] > 0 && sizes[axis] <= 1ULL << 32 && stride > 0 && stride % 16 == 0 &&
            stride < 1ULL << 40 && box[axis] > 0 && box[axis] <= 256 && steps[axis] == 1;
  }
  if (!valid) return CUDA_ERROR_INVALID_VALUE;
  *map = std::bit_cast<CUtensorMap>(
      attention_grid::cuda::ptx::TensorMap{static_cast<const std::byte*>(data),
                                           {sizes[0], sizes[1], sizes[2], sizes[3]},
                                           {strides[0], strides[1], strides[2]},
                                           box[1]});
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-identifier-naming)

namespace attention_grid::cuda {

void* driver_function(const char* name) {
  static const std::map<std::string, void*> functions{
      {"cuCtxGetCurrent", reinterpret_cast<void*>(cuCtxGetCurrent)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(cuCtxSetCurrent)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(cuTensorMapEncodeTiled)}};
  return functions.at(name);
}

int host::current_device() { return current_context == nullptr ? -1 : current_context->device; }

void host::destroy_contexts() {
  primary_contexts.clear();
  current_context = nullptr;
}

bool host::has_context(int device) { return primary_contexts.contains(device); }

}  // namespace attention_grid::cuda
