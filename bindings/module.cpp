#include "module.h"

NB_MODULE(_native, module) {
  using namespace attention_grid::python;
  module.attr("__version__") = ATTENTION_GRID_VERSION;
  bind_machine(module);
  bind_ops(module);
  bind_plans(module);
  bind_torch(module);
  bind_xla(module);
}
