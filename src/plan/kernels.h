// The part of planning that runs on the device of a call.
#pragma once

#include "core/call.h"
#include "plan/dense.h"
#include "plan/spec.h"

namespace attention_grid {

struct PlanKernels {
  /// A copy of `lengths` [batch] within [0, keys].
  const int32_t* (*clamp_lengths)(const Strided& lengths, int64_t batch, int32_t keys, Call&);
  Plan (*build)(PlanSpec, Call&);
  void (*write_dense)(const WriteDense& branch, Call&);
};

}  // namespace attention_grid
