// The forward pass with queries across the lanes.
#pragma once

#include "backend/cpu/attention/rule.h"

namespace attention_grid::cpu::AG_TARGET {

/// Takes a run of panels through blocks of keys. Each block is converted and packed once for all of
/// them, which also makes strides and index maps free.
class Tiled {
 public:
  Tiled(Arena& arena, const Problem& problem, int max_panels);

  AG_INLINE void follow(TileRule* rule) { rule_ = rule; }

  /// Precedes start(), and says whether a single block will follow.
  AG_INLINE void expect_one_block(bool one) { defers_ = one; }

  void start(const Panel* panels, int count);
  void load_block(Keys& keys, const HeadGroup& head_group);
  void meet(int panel, const ScoreTile& score_tile, Logits& logits, Softmax& softmax);

  /// A row of summed values for each query of a panel. Valid until the next call.
  Tile values(int panel, int queries);

 protected:
  void add_non_finite_values(const ScoreTile& score_tile, Tile logits, Tile sums);

  AG_INLINE Tile queries_of(int panel) const { return queries_.from(int64_t{panel} * head_dim_); }
  AG_INLINE Tile sums_of(int panel) const { return sums_.from(int64_t{panel} * value_dim_); }

  const Problem& problem_;
  int head_dim_;   // Rounded up to whole vectors,
  int value_dim_;  // as is this.
  Tile queries_;
  Tile sums_;
  Tile k_;
  Tile v_;
  Tile scores_;
  Tile rows_;
  TileRule* rule_ = nullptr;
  bool non_finite_ = false;

 private:
  void clear_sums() const;

  // With a single block there is nothing to rescale, so the second product waits for values(), and
  // gives rows that need no transposition. `sums_` then holds the weights.
  bool defers_ = false;
  int panels_ = 0;
  PrefetchQueue* ahead_ = nullptr;
  Span* deferred_;  // For each panel, the rows of the block that it has met.
};

}  // namespace attention_grid::cpu::AG_TARGET
