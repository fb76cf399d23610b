// The tangent of the backward pass for one run of panels: ten products for each score tile.
#pragma once

#include "backend/cpu/attention/gradient.h"
#include "backend/cpu/tangent/softmax.h"

namespace attention_grid::cpu::AG_TARGET {

/// Takes the place of Gradient in the backward pass's schedule. It is never `alone`.
class alignas(kCacheLine) GradientTangent {
 public:
  GradientTangent(Arena& arena, const TangentProblem& problem, const Gradients& gradients,
                  int max_panels);

  void run(const HeadGroup& head_group, int64_t first_member, const KeySums& sums,
           const OrderedReduction& reduction, const KvSplit& split);

 private:
  void meet(int panel, const ScoreTile& score_tile, const Strided& bias);
  void find_upstream(int panel, const ScoreTile& score_tile);
  void add_sinks(const Panel& panel, Real* sums) const;

  const TangentProblem& problem_;
  const Gradients& gradients_;
  SoftmaxTangents softmax_;
  QueryRows dout_;
  QuerySums dq_;
  Lanes* deltas_;  // Two for each panel.
  Tile dk_;
  Tile dv_;
  Tile slopes_;  // The gradient of the probabilities, of the logits, and of the scaled products.
  Tile slope_tangents_;
  Tile dense_rows_;
  int64_t bin_count_;
  Real* bins_;
};

}  // namespace attention_grid::cpu::AG_TARGET
