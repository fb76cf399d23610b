#include "backend/cpu/backend.h"

#include "attention_grid/machine.h"
#include "backend/cpu/kernels.h"

namespace attention_grid {

void cpu::attention(const Problem& problem, Call& call) {
  kernels_for(problem.q.dtype).attention(problem, call);
}

void cpu::attention_backward(const Problem& problem, const Gradients& gradients, Call& call) {
  kernels_for(problem.q.dtype).attention_backward(problem, gradients, call);
}

double probes::multiply_add(DType dtype, int64_t rounds) {
  return cpu::kernels_for(dtype).multiply_add_probe(rounds);
}

float probes::read(const float* data, int64_t count) {
  return static_cast<float>(cpu::kernels_for(DType::f32).read_probe(data, count));
}

}  // namespace attention_grid
