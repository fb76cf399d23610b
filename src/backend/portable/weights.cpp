#include "backend/portable/policy.h"
#include "problem/attention/weight_gradients.h"

namespace attention_grid::AG_BACKEND {
namespace {

/// On the CPU, the engine takes the other dtypes.
template <class Function>
void with_weights_dtype(const Problem& problem, const Function& function) {
  if constexpr (Policy::kOnHost) {
    function.template operator()<DType::f64>();
  } else {
    with_dtype(problem.q.dtype, function);
  }
}

void weights(const Problem& problem, Call& call) {
  const int64_t rows = problem.batch * problem.heads * problem.plan.queries;
  with_weights_dtype(problem, [&]<DType kDType>() {
    Policy policy(call);
    policy.for_each(rows, problem.plan.keys, 1000, WriteLogits<kDType>{problem});
    policy.for_each_team(rows, problem.plan.keys, 200.0 * problem.plan.keys,
                         NormaliseLogits<RealFor<kDType>>{problem});
  });
}

void weights_backward(const Problem& problem, const Gradients& gradients, Call& call) {
  with_weights_dtype(problem, [&]<DType kDType>() {
    differentiate_weights<Policy, kDType>(problem, gradients, call);
  });
}

}  // namespace

template <>
WeightKernels kernels() {
  return {false, weights, weights_backward};
}

}  // namespace attention_grid::AG_BACKEND
