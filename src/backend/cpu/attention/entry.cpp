#include "backend/cpu/attention/entry.h"

#include "backend/backend.h"
#include "backend/cpu/stats.h"

namespace attention_grid::cpu::AG_TARGET {

template <>
AttentionKernels kernels() {
  return {attention,
          attention_backward,
          add_attention_gradients,
          [](const Problem& problem) { return logit_unit(problem); },
          true,
          nullptr};
}

}  // namespace attention_grid::cpu::AG_TARGET
