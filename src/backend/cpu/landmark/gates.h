// The landmark rule for one tile.
//
// Exponentials are taken relative to the maximum of their block, and then each block is multiplied
// by one factor for each query. For a past block that is exp(landmark's logit - row_max) / (its
// sum), which makes it one key of the outer softmax. For the own block it is exp(its maximum -
// row_max).
#pragma once

#include "backend/cpu/landmark/prepass.h"

namespace attention_grid::cpu::AG_TARGET {

class Gates final : public TileRule {
 public:
  Gates(Arena& arena, const LandmarkProblem& problem, bool backward, int max_panels);

  void start(const Run& run) override;
  void enter(Span slots) override;
  void screen(const ScoreTile& score_tile, Tile logits) override;
  void update(int panel, const ScoreTile& score_tile, Tile logits, Softmax& softmax) override;
  void differentiate(int panel, const ScoreTile& score_tile, const RowTerms& terms, Tile logits,
                     Tile gradient) override;

 private:
  /// One vector of lanes in one block.
  struct Inner {
    Ints past;
    Vec gate;    ///< The logit with which the block enters the outer softmax.
    Vec origin;  ///< Of its exponentials.
  };

  Inner begin_block(int panel, int segment, int lane, Tile column, int count) const;

  const LandmarkProblem& problem_;
  Real unit_;
  BlockPrepass prepass_;
  Tile gates_;  // The logit of each segment's landmark.
  Run run_ = {};
  BlockList list_ = {};

  // The tokens of each block that the tile meets. The landmark follows them.
  Span segments_[kBlock] = {};
  int segment_count_ = 0;
  int32_t prepassed_ = -1;  // The block that `prepass_` holds.
  bool is_long_ = false;    // Whether the tile is a piece of that block.
};

}  // namespace attention_grid::cpu::AG_TARGET
