// The probes of attention_grid/machine.h, which only the CPU has.
#pragma once

#include "core/portable.h"

namespace attention_grid {

struct ProbeKernels {
  double (*multiply_add)(int64_t rounds);
  double (*read)(const void* data, int64_t count);
};

}  // namespace attention_grid
