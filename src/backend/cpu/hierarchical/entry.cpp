#include "backend/cpu/hierarchical/entry.h"

#include "backend/backend.h"

namespace attention_grid::cpu::AG_TARGET {

template <>
HierarchicalKernels kernels() {
  return {[](const HierarchicalProblem& p, Call& call) {
            (p.pyramid.causal ? causal_hierarchy : bidirectional_hierarchy)(p, call);
          },
          [](const HierarchicalProblem& p, const Gradients& g, Call& call) {
            (p.pyramid.causal ? causal_hierarchy_backward : bidirectional_hierarchy_backward)(p, g,
                                                                                              call);
          }};
}

}  // namespace attention_grid::cpu::AG_TARGET
