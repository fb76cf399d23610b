#include "backend/portable/policy.h"
#include "problem/routing/route_on.h"

namespace attention_grid::AG_BACKEND {

template <>
RoutingKernels kernels() {
  return {routing::route_on<Policy>};
}

}  // namespace attention_grid::AG_BACKEND
