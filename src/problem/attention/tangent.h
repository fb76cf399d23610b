// The tangents of attention and of its gradient. A prime marks a derivative along a direction.
//
// With logits s, probabilities p, dropout factors m, and sums over a row's keys and its sink:
//
//   lse' = sum p s'                      out' = sum p m (s' v + v') - lse' out
//
// Along two directions, with c = s' - lse' for each, and w = c1 c2 + s'':
//
//   lse'' = sum p w                      out'' = sum p m (w v + c1 v2' + c2 v1') - lse'' out
//
// The backward pass gives a logit the gradient ds = p (m dout.v - delta), where a row's delta is
// dout.out - dlse. So ds' = c ds + p (m dout.v' - dout.out').
//
// The forward pass has left each row's maximum and sum, so the passes of a pattern only add terms.
#pragma once

#include "problem/attention/problem.h"

namespace attention_grid {

/// An absent tensor stands for zeros.
struct Direction {
  Strided q;
  Strided k;
  Strided v;
  Strided bias;
  Strided relative_bias;
  Strided sinks;
  Strided lse;  ///< lse', once it is known. It is subtracted from each s'.
};

/// `stats` are final. Row terms, such as lse', are in the accumulator dtype.
struct TangentProblem : Problem {
  /// Whether `out` holds the probabilities, as if v were the identity. `value_dim` is then 0.
  bool dense = false;

  int order = 1;
  Direction along[2] = {};
  Strided deltas = {};  ///< For the backward pass, two columns: delta and dout.out'.

  AG_INLINE Extents row_extents(int64_t columns) const {
    return {batch, heads, plan.queries, columns};
  }
  AG_INLINE Extents out_extents() const { return row_extents(dense ? plan.keys : value_dim); }
};

/// The second derivative of the logit formula in scale * q.k, over its first, given q.k. It is 0
/// unless ScoreMods::saves().
template <class Real, class Value>
AG_INLINE Value curvature(const ScoreConstants<Real>& constants, Value product, const auto& tanh) {
  return tanh(product * constants.scale_over_softcap) * (-2 / constants.softcap);
}

/// Only the CPU has them.
struct TangentKernels {
  /// Adds one plan's terms to the sums of the formulas above, which are accumulators.
  void (*add_terms)(const TangentProblem&, const Strided& out, const Strided& lse, Call&);

  /// Adds the sinks' terms to `lse`, and writes `result`, which may be `out`.
  void (*finish)(const TangentProblem&, const Strided& out, const Strided& lse,
                 const Strided& result, Call&);

  /// Writes the problem's `deltas`.
  void (*find_deltas)(const TangentProblem&, const Gradients&, const Strided& out_tangent, Call&);

  /// For one plan. The problem must be a TangentProblem.
  AttentionKernels::Backward backward;
};

}  // namespace attention_grid
