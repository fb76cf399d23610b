// What an op makes of tensors that have no memory: JAX's tracers, and PyTorch's fake tensors.
#pragma once

#include "reader.h"

namespace attention_grid::python {

/// The name of a dtype, a shape and Shape::like for each result.
///
/// `tensors` are as for read_shape(). They and `options` hold examples in place of the sizes in
/// `shapes` and `symbolic_options`, which may be of any type with arithmetic. With `checks` it
/// throws if the op refuses the examples.
nb::list infer(const schema::Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
               const nb::tuple& shapes, const nb::tuple& symbolic_options, bool checks);

/// Throws if the op refuses the shapes, dtypes or options of a forward call.
void check_shapes(const schema::Schema& schema, const schema::Arguments& arguments);

}  // namespace attention_grid::python
