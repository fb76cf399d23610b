// The loss kernels of one target.
#pragma once

#include "problem/loss/problem.h"

namespace attention_grid::cpu::AG_TARGET::loss {

extern const LossKernels kKernels;

}  // namespace attention_grid::cpu::AG_TARGET::loss
