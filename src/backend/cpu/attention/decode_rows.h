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

  /// Finds the rows of a score tile. The next two need that.
  void find(const ScoreTile& score_tile);

  /// The rows where they lie or, if the products cannot read them there, in a copy.
  Stream stream(const ScoreTile& score_tile);

  /// Lists the memory of the rows.
  void list(const ScoreTile& score_tile, LineList& lines) const;

  /// The same for those that are likely to come next, if heads go `abreast` at a time.
  void list_following(const ScoreTile& score_tile, int abreast, LineList& lines) const;

  AG_INLINE int64_t row_bytes() const { return stored_ * size_; }

  /// Whether the rows are for the products of decode_narrow.h.
  AG_INLINE bool is_narrow() const { return step_ == kLanes; }

  /// Whether the rows that were found lie back to back.
  AG_INLINE bool is_one_run(int count) const { return is_one_run(rows_, count); }

  /// What the products read of a row.
  AG_INLINE int64_t read_bytes() const { return round_up(width_, step_) * size_; }

 private:
  AG_INLINE bool is_transposed() const {
    return tensor_.row == 1 && tensor_.column != 1 && !problem_.kv.is_paged();
  }

  AG_INLINE bool is_one_run(const intptr_t* rows, int count) const {
    return tensor_.column == 1 && rows[count - 1] - rows[0] == (count - 1) * row_bytes();
  }

  void locate(int64_t b, int64_t head, int32_t key, int count, intptr_t* to) const;
  void list(const intptr_t* rows, int count, LineList& lines) const;
  void copy(const ScoreTile& score_tile, int first);

  const Problem& problem_;
  const Strided& tensor_;
  int64_t size_;  // Of an element.
  int channels_;
  int stored_;  // The elements of a row.
  int step_;    // The columns that the products read at once,
  int width_;   // and in all.
  Tile copy_;
  intptr_t rows_[kBlock + kSpareRows] = {};
};

}  // namespace attention_grid::cpu::AG_TARGET
