// Turns Python objects into an op's arguments, or throws BadArgument for one that C++ cannot
// represent. The op checks the rest.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <vector>

#include "core/bad_argument.h"
#include "ops/schemas/schema.h"

namespace attention_grid::python {

namespace nb = nanobind;

/// It becomes a TypeError.
struct BadType : BadArgument {
  using BadArgument::BadArgument;
};

/// For a device that has no kernels of ours, though PyTorch's dispatcher may serve it.
struct BadDevice : BadArgument {
  using BadArgument::BadArgument;
};

/// Of a torch.Tensor. None is an argument that is left out.
View read_tensor(nb::handle tensor, const char* name);

/// Of None, or of a dtype's name and a shape: a view on the device kShapesOnly.
View read_shape(nb::handle description, const char* name);

/// `view` as a contiguous one on that device.
View without_memory(View view);

std::vector<schema::Value> read_options(const schema::Schema& schema, const nb::tuple& options);

/// As NumPy, PyTorch and JAX call it.
const char* name_of(DType dtype);

}  // namespace attention_grid::python
