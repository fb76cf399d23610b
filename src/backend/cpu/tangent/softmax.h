// The probabilities of a score tile, and how its logits change along each direction.
#pragma once

#include "backend/cpu/tangent/operands.h"
#include "problem/attention/tangent.h"

namespace attention_grid::cpu::AG_TARGET {

/// A number for each query of a panel.
struct Lanes {
  /// Zeros if `tensor` is absent.
  void load(const Panel& panel, const Strided& tensor, int column = 0);

  AG_INLINE Vec operator[](int lane) const { return AG_TARGET::load(values + lane); }

  alignas(64) Real values[kPanel];
};

/// The probability of a row's sink.
Real sink_weight(const Problem& problem, int64_t b, int64_t head, int64_t row);

/// Its logit's tangent less that of lse.
Real sink_change(const Direction& direction, int64_t b, int64_t head, int64_t row);

/// One direction's operands, and its tiles.
struct Along {
  Along(Arena& arena, const Problem& problem, const Direction& direction, int max_panels);

  QueryRows q;
  KeyRows k;
  KeyRows v;
  Lanes* lse;
  Problem biased;  ///< Its logit formula only adds the tangents of the biases.
  Logits biases;
  Tile product;  ///< The tangent of scale * q.k, if the logit formula has a curvature.
  Tile change;   ///< That of the logit, less that of lse. It may hold anything where p is 0.
};

/// Takes a run of panels through its blocks of keys. Both kernels build on it.
class SoftmaxTangents {
 public:
  SoftmaxTangents(Arena& arena, const TangentProblem& problem, int max_panels);

  /// Starts on a run, and returns the blocks that it reaches among `slots`.
  Blocks start(const HeadGroup& head_group, int64_t first_member, Span slots);

  /// Loads the keys. False if no panel sees any.
  bool enter(Span block);

  /// Fills the tiles for each panel that sees some of the block, and calls `body(panel, tile)`.
  AG_INLINE void for_each_tile(const auto& body) {
    for (int i = 0; i < count; ++i) {
      if (parts_[i].empty()) continue;
      const ScoreTile score_tile = {panels[i], keys, parts_[i]};
      meet(i, score_tile);
      body(i, score_tile);
    }
  }

  /// Multiplies a tile by the derivative of the logit formula.
  AG_INLINE void chain(const ScoreTile& score_tile, Tile tile) {
    logits.backward(score_tile, tile, {}, nullptr);
  }

  /// Multiplies a tile by the factors of dropout.
  void drop(const ScoreTile& score_tile, Tile tile) const;

  AG_INLINE const Real* inverse(int panel) const { return inverse_[panel].values; }

  Panel* panels;
  int count = 0;
  Keys keys;
  Logits logits;
  QueryRows q;
  KeyRows k;
  KeyRows v;
  Along along[2];
  Tile p;
  Tile bend;  ///< curvature() of each pair, if the logit formula has any.

 private:
  void meet(int panel, const ScoreTile& score_tile);
  void find_change(int panel, const ScoreTile& score_tile, Along& direction);

  const TangentProblem& problem_;
  int max_panels_;
  Span* parts_;
  Lanes* row_max_;
  Lanes* inverse_;
};

}  // namespace attention_grid::cpu::AG_TARGET
