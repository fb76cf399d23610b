// All that the kernels' host code needs of the CUDA runtime. Failures throw std::runtime_error.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "backend/cuda/common/flat_index.h"
#include "backend/cuda/ptx/thread.h"
#include "core/call.h"

struct CUctx_st;

namespace attention_grid::cuda {

/// Makes a device current for its lifetime, and touches no other.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUctx_st* previous_ = nullptr;
};

struct DeviceLimits {
  int capability = 0;  ///< 80 for compute capability 8.0.
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most that one block can have.
};

DeviceLimits limits_of(Device device);

/// Throws unless `status`, a cudaError_t, is success.
void check(int status, const char* action);

/// Looks a function up at run time, so that the library loads where there is no driver.
void* driver_function(const char* name);
#define AG_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&(name))>(driver_function(#name))

/// Queues the zeroing of device memory.
void clear(void* data, std::size_t bytes, const Call& call);

template <class T>
T* allocate_zeros(int64_t count, Call& call) {
  T* data = call.allocate<T>(count);
  clear(data, static_cast<std::size_t>(count) * sizeof(T), call);
  return data;
}

/// Grids have one axis, the only one that is not limited to 65,535 blocks.
struct Grid {
  int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
};

void launch_untyped(void (*kernel)(), void (*invoke)(void (*)(), const void*), const void* argument,
                    Grid grid, const Call& call);

/// Queues `kernel(argument)` on the call's stream, whose device must be current.
template <class Argument>
void launch(void (*kernel)(Argument), Grid grid, const Call& call,
            const std::type_identity_t<Argument>& argument) {
  // Only the tests' host version of the runtime calls a kernel as a function.
  const auto invoke = [](void (*untyped)(), const void* value) {
    reinterpret_cast<void (*)(Argument)>(untyped)(*static_cast<const Argument*>(value));
  };
  if (grid.blocks > INT32_MAX) {
    throw std::invalid_argument("AttentionGrid: the call needs " + std::to_string(grid.blocks) +
                                " CUDA blocks, and at most 2^31 - 1 fit in a grid");
  }
  if (grid.blocks > 0) {
    launch_untyped(reinterpret_cast<void (*)()>(kernel), invoke, &argument, grid, call);
  }
}

inline constexpr int kLoopThreads = 256;

template <class Body>
struct Loop {
  int64_t count;
  Body body;
};

/// Unless it is told how few blocks will do, the assembler spills registers to fit in one more.
template <class Body>
__global__ void __launch_bounds__(kLoopThreads, 2)
    run_loop(const __grid_constant__ Loop<Body> loop) {
  const int64_t index = int64_t{blockIdx.x} * kLoopThreads + threadIdx.x;
  if (index < loop.count) loop.body(index);
}

/// Calls `body(index)` on the device for each index in [0, count). A warp gets 32 consecutive
/// indices, so a body may use warp-wide instructions when `count` is a multiple of 32.
template <class Body>
void for_each(int64_t count, const Call& call, const Body& body) {
  launch(run_loop<Body>, {ceil_div<int64_t>(count, kLoopThreads), kLoopThreads}, call,
         {count, body});
}

template <class Body>
struct GridCell {
  int64_t columns;
  Body body;

  AG_DEVICE void operator()(int64_t index) const {
    const int64_t row = quotient(index, columns);
    body(row, index - row * columns);
  }
};

/// Calls `body(row, column)` on the device for each cell of a grid.
template <class Body>
void for_each_cell(int64_t rows, int64_t columns, const Call& call, const Body& body) {
  for_each(rows * columns, call, GridCell<Body>{columns, body});
}

}  // namespace attention_grid::cuda
