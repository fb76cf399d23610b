// Moves rows of bf16 into the paired operands of the products, with no detour through floats.
//
// The copies return false where the rows do not allow that, and always where operands are
// plain. The caller then takes load_rows(), and pairs what it has loaded.
#pragma once

#include "backend/cpu/tile/rows.h"

namespace attention_grid::cpu::AG_TARGET {

#ifdef AG_PAIRS
template <int Half, std::size_t... Element>
AG_INLINE Vec interleave(Shorts even, Shorts odd, std::index_sequence<Element...> /*elements*/) {
  return bit_cast<Vec>(__builtin_shufflevector(
      even, odd, (Half * kLanes + Element / 2 + Element % 2 * 2 * kLanes)...));
}

/// Pairs the first or the second half of the elements of `even` with those of `odd`.
template <int Half>
AG_INLINE Vec interleave(Shorts even, Shorts odd) {
  return interleave<Half>(even, odd, std::make_index_sequence<2 * kLanes>{});
}

/// Gives what pair_columns() would.
bool copy_column_pairs(const Rows& rows, Tile to);

/// Gives what pair_rows() would. It also returns false if an element is not finite.
bool copy_row_pairs(const Rows& rows, Tile to);
#else
AG_INLINE bool copy_column_pairs(const Rows& /*rows*/, Tile /*to*/) { return false; }
AG_INLINE bool copy_row_pairs(const Rows& /*rows*/, Tile /*to*/) { return false; }
#endif

/// load_rows() and pair_columns() in one.
AG_INLINE void load_column_pairs(const Rows& rows, Tile to) {
  if (copy_column_pairs(rows, to)) return;
  load_rows(rows, to);
  pair_columns(to, to, rows.count, rows.width);
}

}  // namespace attention_grid::cpu::AG_TARGET
