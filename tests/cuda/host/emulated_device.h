// The GPU that the host runtime reports.
#pragma once

#include <functional>

#include "backend/cuda/runtime.h"

namespace attention_grid::cuda::host {

/// An A100's shared memory, and so few multiprocessors that small shapes fill them. Tests change it
/// to reach the kernels that other cards and sizes would take.
inline DeviceLimits emulated_limits{80, 8, 163 * 1024};

/// That of the thread's current context, or -1 if it has none.
int current_device();

/// For tests of one thread. A context costs hundreds of megabytes of its GPU's memory.
bool has_context(int device);
void destroy_contexts();

struct Work {
  enum class Kind : uint8_t { kernel, clearing, allocation };

  Kind kind;
  void* stream;
  int current_device;
};

/// When set, it is told of all work, and no kernel or clearing runs.
inline std::function<void(const Work&)> capture;

}  // namespace attention_grid::cuda::host
