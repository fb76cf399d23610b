// A first pass over a block that is longer than a tile, whose softmax no one tile can complete.
#pragma once

#include "backend/cpu/attention/rule.h"
#include "problem/landmark/problem.h"

namespace attention_grid::cpu::AG_TARGET {

/// All slots of a block.
AG_INLINE Span with_landmark(const BlockList& list, int32_t block) {
  const Span tokens = list.tokens(block);
  return {tokens.begin, lesser(tokens.end + 1, list.keys)};
}

/// What a panel has found in a whole block. It holds only in the lanes for which the block is past.
struct Totals {
  Softmax softmax;
  alignas(64) Real gate[kPanel];  ///< The logit of the landmark.
  Real dot[kPanel];  ///< In the backward pass, the exponentials times their gradients, summed.
};

class BlockPrepass {
 public:
  BlockPrepass(Arena& arena, const Problem& problem, bool backward, int max_panels);

  /// Covers the panels that see the landmark, which is the slot after `tokens`.
  void take(const Run& run, Span tokens);

  AG_INLINE const Totals& operator[](int panel) const { return totals_[panel]; }

 private:
  void meet(const Run& run, int panel, Span tokens);

  const Problem& problem_;
  Totals* totals_;
  Logits logits_;
  Tile k_;
  Tile v_;
  Tile scores_;
  Tile gradient_;
  Keys keys_ = {};
};

}  // namespace attention_grid::cpu::AG_TARGET
