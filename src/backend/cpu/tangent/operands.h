// Tensors with a row for each query or key, in the forms that the products take.
//
// A weight of 0 does not keep a NaN out of a product. So the form that is summed over queries or
// keys has its non-finite values cleared, and these reach the visible pairs through the scores.
#pragma once

#include "backend/cpu/attention/logits.h"

namespace attention_grid::cpu::AG_TARGET {

/// The rows of a run of panels. One whose tensor is absent or has no columns is false.
class QueryRows {
 public:
  QueryRows(Arena& arena, const Strided& tensor, int width, int max_panels);

  AG_INLINE explicit operator bool() const { return width_ > 0; }
  AG_INLINE int width() const { return width_; }

  /// With `inverse`, keeps non-finite values but in the rows for which that is 0.
  void load(int index, const Panel& panel, const Real* inverse = nullptr);

  /// A query to a lane.
  AG_INLINE Tile columns(int panel) const {
    return columns_.from(int64_t{panel} * round_up(width_, kLanes));
  }

  /// Adds to the row of `sums` for each key of the tile these rows, times its `weights`.
  void add_to_keys(int panel, const ScoreTile& score_tile, Tile weights, Tile sums) const;

 private:
  const Strided& tensor_;
  int width_;
  Tile rows_;
  Tile columns_;
  Tile paired_rows_;
  Tile paired_weights_;
};

/// The rows of a block of keys. It is false as QueryRows is.
class KeyRows {
 public:
  KeyRows(Arena& arena, const Problem& problem, const Strided& tensor, int width);

  AG_INLINE explicit operator bool() const { return width_ > 0; }

  void load(Keys& keys, const HeadGroup& head_group);

  /// Writes the product of each key with each query to `scores`, or if `adds` adds it. Returns
  /// whether `scores` holds anything now: a product with a false operand is skipped.
  bool dot(const QueryRows& queries, int panel, const ScoreTile& score_tile, Tile scores,
           bool adds = false) const;

  /// Adds to the lane of `sums` for each query these rows, times its `weights`.
  void add_to_queries(const ScoreTile& score_tile, Tile weights, Tile sums) const;

  /// Puts NaN in the scores of each key whose row had a non-finite value.
  void mark_non_finite(const ScoreTile& score_tile, Tile scores) const;

 private:
  const Strided& tensor_;
  int width_;
  Tile finite_;
  Tile spare_;
  Tile paired_weights_;
  Tile for_dots_ = {};
  bool all_finite_ = true;
  bool is_finite_[kBlock];
};

/// A sum for each query of a run of panels, a query to a lane.
class QuerySums {
 public:
  QuerySums(Arena& arena, int width, int max_panels);

  AG_INLINE Tile operator[](int panel) const {
    return columns_.from(int64_t{panel} * round_up(width_, kLanes));
  }

  void clear(int panels) const;

  /// A query to a row. Valid until the next call.
  Tile rows(int index, const Panel& panel) const;

 private:
  int width_;
  Tile columns_;
  Tile rows_;
};

/// Sets a tile of scores to 0.
AG_INLINE void clear(const ScoreTile& score_tile, Tile scores) {
  fill(scores.data, int64_t{score_tile.count()} * kPanel, 0);
}

}  // namespace attention_grid::cpu::AG_TARGET
