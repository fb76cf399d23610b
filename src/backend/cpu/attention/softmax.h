// The online softmax of a panel, and the step from its sums to finished rows.
#pragma once

#include "backend/cpu/attention/logits.h"

namespace attention_grid::cpu::AG_TARGET {

/// For each lane the largest logit so far, and the sum of the exponentials relative to it. They are
/// kept apart, also in `stats`, since one number would lose the sum beside a huge maximum.
struct Softmax {
  AG_INLINE void reset() {
    fill(row_max, kPanel, -kInfinity);
    fill(sum, kPanel, 0);
  }

  /// Turns logits into exponentials relative to the new maximum, less those that dropout removes.
  /// Sums of earlier exponentials must be multiplied by `keep`.
  void update(const Problem& problem, const ScoreTile& score_tile, Real unit, Tile scores);

  /// The same without dropout, for a tile whose stride is a proper divisor of kLanes. It uses a
  /// vector past the last key.
  void update_packed(const Problem& problem, Real unit, Tile scores, int keys);

  /// Takes in the softmax over other keys. Sums of the exponentials of either must be multiplied by
  /// its `keep`.
  void join(Softmax& other, Real unit);

  alignas(64) Real row_max[kPanel];
  Real sum[kPanel];
  Real keep[kPanel];
};

/// Writes the outputs of a panel, given a row of unnormalised sums of values for each query.
void finish_rows(const Problem& problem, const Panel& panel, Real unit, const Softmax& softmax,
                 Tile values);

}  // namespace attention_grid::cpu::AG_TARGET
