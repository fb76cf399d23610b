#include "backend/cpu/policy.h"
#include "backend/ops_on.h"

namespace attention_grid::cpu {

const PortableOps& portable_ops() {
  static const PortableOpsOn<CpuPolicy> ops;
  return ops;
}

}  // namespace attention_grid::cpu
