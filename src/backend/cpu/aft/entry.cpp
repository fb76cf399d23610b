#include "backend/cpu/aft/entry.h"

#include "backend/backend.h"

namespace attention_grid::cpu::AG_TARGET {

template <>
AftKernels kernels() {
#ifdef AG_PAIRS
  // Products of bf16 pairs would round the exponentials, so this target has no other AFT source.
  return AG_UNPAIRED_TARGET::kernels<AftKernels>();
#else
  return {aft::forward, aft::backward, aft::decode};
#endif
}

}  // namespace attention_grid::cpu::AG_TARGET
