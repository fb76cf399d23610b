// The forward pass with both products in int16.
#pragma once

#include "backend/cpu/attention/tiled.h"
#include "backend/cpu/tile/integer_product.h"

#ifdef AG_INTEGERS
namespace attention_grid::cpu::AG_TARGET {

/// Each row of q, k and v is rounded to multiples of a step of its own, and the weights to a step
/// for each query and block. A pair or a row of v for which that is too coarse is multiplied in
/// floats. No choice looks at other rows, so what a query does not see changes no bit of its
/// result.
class Quantized : public Tiled {
 public:
  /// Whether it may stand in for Tiled, and is faster. It depends on the shape, not on the data.
  static bool suits(const Problem& problem);

  Quantized(Arena& arena, const Problem& problem, int max_panels);

  void start(const Panel* panels, int count);
  void load_block(Keys& keys, const HeadGroup& head_group);
  void meet(int panel, const ScoreTile& score_tile, Logits& logits, Softmax& softmax);

 private:
  struct QuerySteps {
    alignas(64) Real of[kPanel];
    Real largest;
  };

  void round_keys(int count);
  void round_values(int count);
  void redo_coarse_scores(int panel, const ScoreTile& score_tile);
  void round_weights(const ScoreTile& score_tile);

  AG_INLINE Tile query_pairs_of(int panel) const {
    return query_pairs_.from(int64_t{panel} * depth_);
  }

  int depth_;        // Channel c of q and k is paired with channel c + depth_.
  Real most_steps_;  // The largest product of a query's and a key's step that is fine enough.
  QuerySteps* query_steps_;
  Tile query_pairs_;
  Tile key_pairs_;
  Tile value_pairs_;   // Of neighbouring keys,
  Tile weight_pairs_;  // as are these.
  Tile logits_;        // With a spare row at either end, to fill a pair.
  alignas(64) Real key_steps_[kBlock];
  Real value_steps_[kBlock];
  Real weight_steps_[kPanel];
  Real largest_key_step_ = 0;
  bool float_values_ = false;  // Whether rows of v were left out. `v_` then holds those alone.
};

}  // namespace attention_grid::cpu::AG_TARGET
#endif
