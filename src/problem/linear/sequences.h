// The sequences that a recurrence runs along.
#pragma once

#include "core/portable.h"

namespace attention_grid {

/// The tokens [begin, end) of row b.
struct Sequence {
  int64_t index;
  int64_t b;
  int32_t begin;
  int32_t end;
};

/// Kernels touch only the visible tokens of these. The op writes the zeros of the others.
struct Sequences {
  int64_t batch = 0;
  int32_t length = 0;
  int32_t per_row = 1;
  int32_t longest = 0;   ///< No sequence has more tokens.
  bool has_gaps = true;  ///< Whether a token may be hidden, or belong to no sequence.
  Strided offsets;
  Strided key_mask;

  AG_INLINE int64_t count() const { return batch * per_row; }

  /// Offsets on a device have not been checked, so they are clamped.
  AG_INLINE Sequence operator[](int64_t index) const {
    if (!offsets) return {index, index, 0, length};
    const int64_t b = index / per_row;
    const int64_t place = index - b * per_row;
    const int64_t begin = clamped<int64_t>(offsets.integer(0, 0, place), 0, length);
    const int64_t end = clamped<int64_t>(offsets.integer(0, 0, place + 1), begin, length);
    return {index, b, static_cast<int32_t>(begin), static_cast<int32_t>(end)};
  }

  AG_INLINE bool is_visible(int64_t b, int32_t token) const {
    return !key_mask || key_mask.flag(b, 0, token);
  }
};

}  // namespace attention_grid
