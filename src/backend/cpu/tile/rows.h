// Moves rows between tensors, of any dtype and strides, and tiles.
#pragma once

#include "backend/cpu/tile/product.h"

namespace attention_grid::cpu::AG_TARGET {

/// Some rows of a tensor, in any order.
struct Rows {
  const Strided& tensor;
  const int64_t* offsets;  ///< Where each row starts.
  int count;
  int width;
  int32_t first_column = 0;
  const int32_t* columns = nullptr;  ///< If given, the columns in place of a run of them.
};

/// Whether so many columns of the tensor can serve as a tile where they are.
AG_INLINE bool lies_like_a_tile(const Strided& tensor, int width) {
  return tensor.dtype == kRealDType && tensor.column == 1 && width % kLanes == 0;
}

/// Any number of rows of zeros, to be read only.
extern const Tile kZeros;

/// Fills each row up to a whole vector with zeros. Returns whether all elements are finite.
bool load_rows(const Rows& rows, Tile to);

/// Multiplies row i by factors[i], if given.
void store_rows(Tile from, const Rows& rows, const Real* factors = nullptr);

/// Adds a multiple of the rows to a tensor of Real.
void add_rows(Tile from, const Rows& rows, Real factor = 1);

/// Copies whole vectors.
void copy_rows(Tile from, Tile to, int rows, int columns);

/// to = x a + y b, for rows of whole vectors.
AG_INLINE void mix_rows(Real* to, Real x, const Real* a, Real y, const Real* b, int columns) {
#pragma GCC unroll 2
  for (int c = 0; c < columns; c += kLanes) {
    store(to + c, fma(load(a + c), splat(x), load(b + c) * y));
  }
}

/// Both sizes are rounded up to whole vectors.
void transpose(Tile from, Tile to, int rows, int columns);

/// Replaces infinities and NaNs by 0, and says whether there were any.
bool clear_non_finite(Tile tile, int rows, int columns);

}  // namespace attention_grid::cpu::AG_TARGET
