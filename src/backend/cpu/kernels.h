// The entry points of one compiled copy of the kernels, and the choice among the copies.
#pragma once

#include "core/call.h"
#include "problem/aft/backends.h"
#include "problem/attention/problem.h"
#include "problem/hierarchical/problem.h"
#include "problem/landmark/problem.h"
#include "problem/loss/problem.h"
#include "problem/rotary/rotation.h"

namespace attention_grid::cpu {

struct Kernels {
  const AftKernels* aft;  ///< Null where products take pairs of bf16.
  const LossKernels* loss;
  void (*attention)(const Problem&, Call&);
  void (*attention_backward)(const Problem&, const Gradients&, Call&);
  /// Adds to gradients of q, k and v that are accumulators. It takes no others.
  void (*add_attention_gradients)(const Problem&, const Gradients&, Call&);
  void (*hierarchical_attention)(const HierarchicalProblem&, Call&);
  void (*hierarchical_attention_backward)(const HierarchicalProblem&, const Gradients&, Call&);
  void (*landmark_attention)(const LandmarkProblem&, Call&);
  void (*landmark_attention_backward)(const LandmarkProblem&, const Gradients&, Call&);
  void (*choose_blocks)(const LandmarkProblem&, const Choices&, Call&);
  void (*rotate)(const Rotation&, Call&);
  void (*add_weights)(const Problem&, Call&);
  void (*weights_backward)(const Problem&, const Gradients&, Call&);
  double (*multiply_add_probe)(int64_t rounds);
  double (*read_probe)(const void* data, int64_t count);
};

/// The kernels of the current instruction set for tensors of `dtype`.
const Kernels& kernels_for(DType dtype);

}  // namespace attention_grid::cpu
