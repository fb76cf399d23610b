// The plans that the ops of this process share.
#pragma once

#include <nanobind/nanobind.h>

#include "attention_grid/plan_cache.h"

namespace attention_grid::python {

/// Needs no GIL.
PlanCache& shared_plans();

/// Makes torch tensors the owners of the plans that were built from them, which are then freed
/// with their storage. Items that cannot be part of a pattern are passed over.
void tie_plans_to(const nanobind::tuple& tensors);

}  // namespace attention_grid::python
