// The forward pass for the few heads of one query, on a list of keys.
#pragma once

#include "backend/cpu/attention/softmax.h"
#include "backend/cpu/tile/strips.h"

namespace attention_grid::cpu::AG_TARGET {

/// Has the interface of Tiled, and its logits bit for bit. Each row of k and v serves so few heads
/// that packing it would not pay, so the products read it where it lies.
class Listed {
 public:
  /// It needs rows of whole vectors in the type of the products, and no hidden key, whose value might be NaN.
  static bool suits(const Problem& problem);

  Listed(Arena& arena, const Problem& problem, int max_panels);

  void start(const Panel* panels, int count);
  AG_INLINE void load_block(Keys& /*keys*/, const HeadGroup& /*head_group*/) {}
  void meet(int panel, const ScoreTile& score_tile, Logits& logits, Softmax& softmax);
  AG_INLINE Tile values(int /*panel*/, int /*queries*/) const { return sums_; }

 private:
  /// Keys in a strip of the first product.
  static constexpr int kKeys = kFewestSums;

  void find_rows(const ScoreTile& score_tile);
  void score(int keys, int lane);
  void weigh(Span keys, int head, int column);

  const Problem& problem_;
  Tile queries_;  // A head to a lane.
  Tile sums_;     // A row for each head.
  Tile scores_;
  Tile rows_;
  const char* k_[kBlock + 2 * kKeys] = {};  // The rows of a block, and the first of the next.
  const char* v_[kBlock + 2 * kKeys] = {};
};

}  // namespace attention_grid::cpu::AG_TARGET
