#include "backend/cpu/linear/entry.h"

#include "backend/backend.h"

namespace attention_grid::cpu::AG_TARGET {

// Products of bf16 pairs would round the state at every chunk, so that target has no other source
// of this folder.

template <>
LinearKernels kernels() {
#ifdef AG_PAIRS
  return AG_UNPAIRED_TARGET::kernels<LinearKernels>();
#else
  return {linear::forward, linear::backward};
#endif
}

template <>
ConvolutionKernels kernels() {
#ifdef AG_PAIRS
  return AG_UNPAIRED_TARGET::kernels<ConvolutionKernels>();
#else
  return {linear::convolve, linear::convolve_backward};
#endif
}

}  // namespace attention_grid::cpu::AG_TARGET
