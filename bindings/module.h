// One function for each source file, which adds that file's names to the module.
#pragma once

#include <nanobind/nanobind.h>

namespace attention_grid::python {

void bind_machine(nanobind::module_& module);
void bind_ops(nanobind::module_& module);
void bind_plans(nanobind::module_& module);
void bind_torch(nanobind::module_& module);
void bind_xla(nanobind::module_& module);

}  // namespace attention_grid::python
