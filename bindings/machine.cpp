#include "attention_grid/machine.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "module.h"

namespace attention_grid::python {
namespace {

namespace nb = nanobind;

DType dtype_named(const std::string& name) {
  if (name == "float32") return DType::f32;
  if (name == "float64") return DType::f64;
  if (name == "bfloat16") return DType::bf16;
  if (name == "float16") return DType::f16;
  throw std::invalid_argument(
      "probe_multiply_add: dtype must be float32, float64, bfloat16 or float16, got " + name);
}

double probe_multiply_add(const std::string& dtype, std::int64_t rounds) {
  const nb::gil_scoped_release unlocked;
  return probes::multiply_add(dtype_named(dtype), rounds);
}

float probe_read(const nb::ndarray<const float, nb::c_contig, nb::device::cpu>& data) {
  const nb::gil_scoped_release unlocked;
  return probes::read(data.data(), static_cast<std::int64_t>(data.size()));
}

}  // namespace

void bind_machine(nb::module_& module) {
  module.def("available_isas", &available_isas, "The instruction sets that this processor runs.");
  module.def("current_isa", &current_isa, "The instruction set that the CPU kernels use.");
  module.def("use_isa", &use_isa, nb::arg("name"), "Makes the CPU kernels use an available one.");
  module.def("built_with_cuda", &built_with_cuda, "Whether this build has the CUDA kernels.");
  module.def("probe_multiply_add", &probe_multiply_add, nb::arg("dtype"), nb::arg("rounds"));
  module.def("probe_read", &probe_read, nb::arg("data").noconvert());
}

}  // namespace attention_grid::python
