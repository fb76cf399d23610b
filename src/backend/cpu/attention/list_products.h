// Products for the few heads of one query, on a list of keys. Each row of k and v serves so few
// heads that packing it would not pay, so they read it where it lies.
#pragma once

#include "backend/cpu/attention/logits.h"
#include "backend/cpu/tile/strips.h"

namespace attention_grid::cpu::AG_TARGET {

class ListProducts {
 public:
  enum Side : uint8_t { kKeys, kValues };

  /// The rows in a strip of dot(), which may write so many less one past the last.
  static constexpr int kStrip = kFewestSums;

  /// They need rows of whole vectors, and no hidden key, whose value
  /// might be NaN. `weighed` is the side that weigh() is to take.
  static bool suit(const Problem& problem, Side weighed);

  AG_INLINE explicit ListProducts(const Problem& problem) : problem_(problem) {}

  /// Precedes the products with a score tile's rows.
  void find_rows(const ScoreTile& score_tile);

  /// What multiply() gives for the rows and paired `columns`, bit for bit.
  void dot(Side side, Tile columns, Tile to) const;

  /// Adds the rows, times paired weights[key][head], to each head's row of `sums`. That has kPanel
  /// rows.
  void weigh(Side side, Tile weights, Tile sums) const;

 private:
  AG_INLINE int width(Side side) const {
    return side == kKeys ? problem_.head_dim : problem_.value_dim;
  }

  const Problem& problem_;
  int keys_ = 0;
  int heads_ = 0;
  const char* rows_[2][kBlock + 2 * kStrip] = {};  // Those of a block, and the first of the next.
};

}  // namespace attention_grid::cpu::AG_TARGET
