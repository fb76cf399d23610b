#include "module.h"

NB_MODULE(_native, module) {
  using namespace attention_grid::python;
  module.attr("__version__") = ATTENTION_GRID_VERSION;
  bind_aft(module);
  bind_attention(module);
  bind_hierarchical(module);
  bind_landmark(module);
  bind_loss(module);
  bind_machine(module);
  bind_merge(module);
  bind_paged(module);
  bind_pattern(module);
  bind_plans(module);
  bind_rotary(module);
  bind_routing(module);
  bind_sparse(module);
  bind_torch(module);
  bind_xla(module);
}
