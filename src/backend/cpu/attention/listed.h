// The forward pass for the few heads of one query, on a list of keys.
#pragma once

#include "backend/cpu/attention/list_products.h"
#include "backend/cpu/attention/softmax.h"

namespace attention_grid::cpu::AG_TARGET {

/// Has the interface of Tiled, and its logits bit for bit, but uses ListProducts.
class Listed {
 public:
  AG_INLINE static bool suits(const Problem& problem) {
    return ListProducts::suit(problem, ListProducts::kValues);
  }

  Listed(Arena& arena, const Problem& problem, int max_panels);

  void start(const Panel* panels, int count);
  AG_INLINE void load_block(Keys& /*keys*/, const HeadGroup& /*head_group*/) {}
  void meet(int panel, const ScoreTile& score_tile, Logits& logits, Softmax& softmax);
  AG_INLINE Tile values(int /*panel*/, int /*queries*/) const { return sums_; }

 private:
  const Problem& problem_;
  Tile queries_;  // A head to a lane.
  Tile sums_;     // A row for each head.
  Tile scores_;
  Tile rows_;
  ListProducts products_;
};

}  // namespace attention_grid::cpu::AG_TARGET
