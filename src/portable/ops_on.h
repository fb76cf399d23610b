// PortableOps for one policy. Each back end includes this in one translation unit.
#pragma once

#include "plan/build.h"
#include "portable/elementwise.h"
#include "portable/ops.h"
#include "portable/policy.h"
#include "rotary/rotate.h"
#include "sparse/ops_on.h"

namespace attention_grid {

template <class Policy>
class PortableOpsOn final : public PortableOps {
 public:
  void rotate(const Rotation& rotation, Call& call) const override {
    rotate_on<Policy>(rotation, call);
  }

  const sparse::Ops& sparse_ops() const override {
    static const sparse::OpsOn<Policy> ops;
    return ops;
  }

  void zero(const Strided& tensor, Extents extents, Call& call) const override {
    Policy(call).for_each(extents.batch * extents.heads * extents.rows, extents.columns, 100,
                          Zero{tensor, extents});
  }

  const int32_t* clamp_lengths(const Strided& lengths, int64_t batch, int32_t keys,
                               Call& call) const override {
    auto* result = call.allocate<int32_t>(batch);
    Policy(call).for_each(1, batch, 10, ClampLengths{lengths, keys, result});
    return result;
  }

  Plan build(const Recipe& recipe, Call& call) const override {
    return build_plan<Policy>(recipe, call);
  }
};

}  // namespace attention_grid
