// One function for each source file, which adds that file's names to the module.
//
// An op `f` is bound as f(tensors, options, results) and f_backward(tensors, options, results,
// upstream, gradients). Each argument is a tuple in the order that the op's Python class declares.
#pragma once

#include <nanobind/nanobind.h>

namespace attention_grid::python {

void bind_aft(nanobind::module_& module);
void bind_attention(nanobind::module_& module);
void bind_hierarchical(nanobind::module_& module);
void bind_landmark(nanobind::module_& module);
void bind_loss(nanobind::module_& module);
void bind_machine(nanobind::module_& module);
void bind_merge(nanobind::module_& module);
void bind_paged(nanobind::module_& module);
void bind_pattern(nanobind::module_& module);
void bind_plans(nanobind::module_& module);
void bind_rotary(nanobind::module_& module);
void bind_routing(nanobind::module_& module);
void bind_sparse(nanobind::module_& module);
void bind_torch(nanobind::module_& module);
void bind_xla(nanobind::module_& module);

}  // namespace attention_grid::python
