// The GPU that the host runtime reports.
#pragma once

#include "cuda/runtime.h"

namespace attention_grid::cuda::host {

/// An A100's shared memory, and so few multiprocessors that small shapes fill them. Tests change it
/// to reach the kernels that other cards and sizes would take.
inline DeviceLimits emulated_limits{80, 8, 163 * 1024};

}  // namespace attention_grid::cuda::host
