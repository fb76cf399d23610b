// Where Decode reads the rows of a block.
#pragma once

#include "backend/cpu/attention/decode_products.h"
#include "backend/cpu/attention/logits.h"

namespace attention_grid::cpu::AG_TARGET {

/// The keys or the values of a problem.
class DecodedRows {
 public:
  enum class Side : uint8_t { keys, values };

  DecodedRows(Arena& arena, const Problem& problem, Side side);

  /// Precedes the blocks of a task.
  void start() const;

  /// Cuts the rows of a score tile into streams, and returns their number. The rows stay where
  /// they lie if the products can read them there, and are otherwise copied.
  int streams(const ScoreTile& score_tile, Stream* to) const;

  /// Enough for pages of this many rows.
  static constexpr int kShortestPage = 8;
  static constexpr int kMostStreams = kBlock / kShortestPage + 1;

 private:
  void copy(const ScoreTile& score_tile) const;
  Upcoming after(const ScoreTile& score_tile, int first) const;

  const Problem& problem_;
  const Strided& tensor_;
  Side side_;
  int channels_;
  int stored_;  // The elements of a row.
  int width_;   // The columns that the products read.
  Tile copy_;
};

}  // namespace attention_grid::cpu::AG_TARGET
