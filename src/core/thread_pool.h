// The executor for callers that bring none.
#pragma once

#include "attention_grid/context.h"

namespace attention_grid {

/// A pool with one thread for each processor that the process may use, the caller's included. Its
/// threads start on first use. It may be entered from several threads at once and from its own
/// tasks, and a forked child gets a new one.
Executor& default_executor();

}  // namespace attention_grid
