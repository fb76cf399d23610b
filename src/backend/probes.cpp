#include "problem/probes.h"

#include "attention_grid/machine.h"
#include "backend/backend.h"
#include "backend/isa.h"

namespace attention_grid {

double probes::multiply_add(DType dtype, int64_t rounds) {
  return Backend::cpu_kernels<ProbeKernels>(selected_isa(), dtype).multiply_add(rounds);
}

float probes::read(const float* data, int64_t count) {
  return static_cast<float>(
      Backend::cpu_kernels<ProbeKernels>(selected_isa(), DType::f32).read(data, count));
}

}  // namespace attention_grid
