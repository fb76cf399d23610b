// From the products q.k to logits, and from the gradient of the logits back.
#pragma once

#include "backend/cpu/attention/panel.h"
#include "backend/cpu/tile/scratch.h"

namespace attention_grid::cpu::AG_TARGET {

/// The scores of a panel against some of the keys of a block, which have a row each.
struct ScoreTile {
  const Panel& panel;
  const Keys& keys;
  Span slots;
  PrefetchQueue* ahead = nullptr;  ///< For its products.

  AG_INLINE int count() const { return slots.end - slots.begin; }
  AG_INLINE int first() const { return keys.index(slots.begin); }

  /// Calls `body(key, lane)` for each vector of such a tile.
  AG_INLINE void for_each(const auto& body) const {
    const int n = count();
    const int lanes = panel.lanes;
    for (int lane = 0; lane < lanes; lane += kLanes) {
      for (int key = 0; key < n; ++key) body(key, lane);
    }
  }

  /// True in the lanes whose probability dropout keeps.
  AG_INLINE Ints kept(const Dropout& dropout, int key, int lane) const {
    const Words key_code = Words{} + keys.dropout_code[first() + key];
    return __builtin_convertvector(dropout.keeps(load<Words>(panel.dropout_code + lane), key_code),
                                   Ints);
  }
};

class Logits {
 public:
  Logits(Arena& arena, const Problem& problem);

  /// See logit_unit().
  AG_INLINE Real unit() const { return unit_; }

  /// Turns products into logits, -inf where hidden, and says whether any may be hidden.
  bool apply(const ScoreTile& score_tile, Tile scores);

  /// Whether apply_packed() can take its place: no span or bit hides a key, and the products are
  /// only scaled, or are those of a single query and get a bias.
  bool can_pack(const ScoreTile& score_tile) const;

  /// For a tile with a column for each query and no spare lanes.
  bool apply_packed(const ScoreTile& score_tile, Real* scores);

  /// Follows apply(). Adds the gradient of the logits to that of the bias, if given, and to `bins`,
  /// if given, which has the layout of the relative bias for the heads of the head group. Then
  /// turns it into the gradient of the scaled products.
  void backward(const ScoreTile& score_tile, Tile gradient, const Strided& bias, Real* bins);

 private:
  struct Scores;

  void add_bias(const ScoreTile& score_tile, Tile scores);
  void add_relative_bias(const ScoreTile& score_tile, Tile scores) const;
  bool hide_outside_spans(const ScoreTile& score_tile, Tile scores) const;
  bool hide_unset_bits(const ScoreTile& score_tile, Tile scores) const;
  void hide_by_span_words(const ScoreTile& score_tile, Tile scores) const;

  const Problem& problem_;
  ScoreConstants<Real> constants_;
  Real unit_;
  Tile bias_rows_;
  Tile bias_;
  Tile saved_ = {};
};

}  // namespace attention_grid::cpu::AG_TARGET
