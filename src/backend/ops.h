// The work that is written once for every back end (see policy.h), as validation code calls it.
#pragma once

#include "core/call.h"
#include "core/portable.h"
#include "plan/dense.h"
#include "plan/spec.h"
#include "problem/attention/problem.h"
#include "problem/landmark/ops.h"
#include "problem/merge/problem.h"
#include "problem/paged/bodies.h"
#include "problem/rotary/rotation.h"
#include "problem/routing/problem.h"
#include "problem/sparse/ops.h"

namespace attention_grid {

class PortableOps {
 public:
  virtual ~PortableOps() = default;

  virtual void rotate(const Rotation& rotation, Call& call) const = 0;

  virtual void route(const Routing& routing, Call& call) const = 0;

  /// Writes the rows of `copy.tokens` into the pages, or the other way.
  virtual void copy_pages(const paged::Copy& copy, Call& call) const = 0;
  virtual void map_pages(const paged::MapKeys& map, int64_t tables, Call& call) const = 0;

  virtual const landmark::Ops& landmark_ops() const = 0;
  virtual const sparse::Ops& sparse_ops() const = 0;

  /// For tensors of a floating dtype, as are the next two.
  virtual void fill(const Strided& tensor, Extents extents, double value, Call& call) const = 0;

  void zero(const Strided& tensor, Extents extents, Call& call) const {
    fill(tensor, extents, 0, call);
  }

  /// Adds `term` to `sum`, which has the same dtype or f32 for one of 16 bits.
  virtual void add(const Strided& sum, const Strided& term, Extents extents, Call& call) const = 0;

  /// A copy of `lengths` [batch] within [0, keys].
  virtual const int32_t* clamp_lengths(const Strided& lengths, int64_t batch, int32_t keys,
                                       Call& call) const = 0;

  virtual Plan build(const PlanSpec& spec, Call& call) const = 0;
  virtual void write_dense(const WriteDense& branch, Call& call) const = 0;

  /// See problem/attention/weights.h.
  virtual void weights(const Problem& problem, Call& call) const = 0;
  virtual void weights_backward(const Problem& problem, const Gradients& gradients,
                                Call& call) const = 0;

  /// The arrays of parts are the host's. `lse` and the `top` and `sum` of `result` are optional.
  virtual void merge(const Merge& merge, const MergePart& result, const Strided& lse,
                     Call& call) const = 0;

  /// For parts with no `sum`. Each `top` holds the gradient of a log-sum-exp.
  virtual void merge_backward(const Merge& merge, const MergePart& gradient,
                              const MergePart* results, Call& call) const = 0;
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
