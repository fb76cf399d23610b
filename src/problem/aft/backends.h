// The AFT kernels of each back end. No size of the problem is 0, but for the length in decoding.
#pragma once

#include "core/call.h"
#include "problem/aft/problem.h"

namespace attention_grid {

struct AftKernels {
  void (*forward)(const AftProblem&, Call&);
  void (*backward)(const AftProblem&, const AftResults&, Call&);
  void (*decode)(const AftProblem&, const AftStates&, Call&);
};

namespace cuda {
const AftKernels& aft_kernels();
}

}  // namespace attention_grid
