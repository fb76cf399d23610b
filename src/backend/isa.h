// Which instruction set the CPU's kernels use.
#pragma once

#include "core/call.h"

namespace attention_grid {

/// The one that current_isa() names.
Isa selected_isa();

}  // namespace attention_grid
