// The work that is written once for every back end (see policy.h), as validation code calls it.
#pragma once

#include "core/call.h"
#include "core/portable.h"
#include "plan/recipe.h"
#include "rotary/rotation.h"
#include "sparse/ops.h"

namespace attention_grid {

class PortableOps {
 public:
  virtual ~PortableOps() = default;

  virtual void rotate(const Rotation& rotation, Call& call) const = 0;

  virtual const sparse::Ops& sparse_ops() const = 0;

  virtual void zero(const Strided& tensor, Extents extents, Call& call) const = 0;

  /// A copy of `lengths` [batch] within [0, keys].
  virtual const int32_t* clamp_lengths(const Strided& lengths, int64_t batch, int32_t keys,
                                       Call& call) const = 0;

  virtual Plan build(const Recipe& recipe, Call& call) const = 0;
};

// Each returns a PortableOpsOn its own policy.
namespace cpu {
const PortableOps& portable_ops();
}
namespace cuda {
const PortableOps& portable_ops();
}

inline const PortableOps& portable_ops(Device device) {
  return device.kind == DeviceKind::cuda ? cuda::portable_ops() : cpu::portable_ops();
}

}  // namespace attention_grid
