// Which instruction set the CPU's kernels use.
#pragma once

#include <vector>

#include "core/call.h"

namespace attention_grid {

/// Those that this processor runs, four at most. The fastest comes first.
const std::vector<Isa>& supported_isas();

/// The one in use until use_isa() is called.
Isa initial_isa();

/// The one that current_isa() names.
Isa selected_isa();

}  // namespace attention_grid
