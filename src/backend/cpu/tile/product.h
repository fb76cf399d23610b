// The one matrix product, on tiles that are in cache.
#pragma once

#include "backend/cpu/tile/prefetch.h"

namespace attention_grid::cpu::AG_TARGET {

/// Queries that go through the keys together. They all work on a key that any of them sees, so more
/// than 32 would waste much under a window.
inline constexpr int kPanel = lesser(kStripVectors * kLanes, 32);

/// Rows of whole vectors in scratch memory.
struct Tile {
  Real* data;
  int64_t stride;

  AG_INLINE Real* operator[](int64_t row) const { return data + row * stride; }
  AG_INLINE Tile from(int64_t row, int64_t column = 0) const {
    return {data + row * stride + column, stride};
  }
};

/// A row stride for `width` columns. It is an odd number of cache lines, so that a column of the
/// tile spreads over all cache sets.
AG_INLINE int64_t tile_stride(int width) {
  constexpr int line = kCacheLine / sizeof(Real);
  return int64_t{ceil_div(round_up(width, kLanes * kPair), line) | 1} * line;
}

/// The left operand is broadcast one element at a time, so it may lie either way round.
struct Broadcast {
  const Real* data;
  int64_t row;
  int64_t depth;
};

AG_INLINE Broadcast by_rows(Tile tile) { return {tile.data, tile.stride, 1}; }
AG_INLINE Broadcast by_columns(Tile tile) { return {tile.data, 1, tile.stride}; }

struct Extent {
  int rows;
  int columns;
  int depth;
  PrefetchQueue* ahead = nullptr;  ///< If given, is fetched from in step with the arithmetic.
};

/// One step along the depth of a product.
AG_INLINE Vec dot_step(Vec a, Vec b, Vec sum) {
#ifdef AG_PAIRS
  return dot_pairs(a, b, sum);
#else
  return fma(a, b, sum);
#endif
}

/// The operands of these products are paired along the depth (see pair_rows and pair_columns).
/// Columns are rounded up to whole vectors. Each element is summed in the order of the depth,
/// whatever the extent.

/// c = a b.
void multiply(Broadcast a, Tile b, Tile c, Extent extent);

/// c = c * keep + a b, where `keep` has one factor for each column, or is null for 1.
void multiply_add(Broadcast a, Tile b, Tile c, Extent extent, const Real* keep = nullptr);

/// Adds row i of `factor` * a b to row `rows[i]` of c. No row may be named twice.
void multiply_scatter(Broadcast a, Tile b, Tile c, const int32_t* rows, Extent extent, Real factor);

/// Runs multiply-adds of the kind that the products use, and returns their number of operations.
double multiply_add_probe(int64_t rounds);

// Where kPair is 2, a lane of an operand holds two bf16 values that are neighbours along the depth.
// These functions then write `to`, which may be `from`, and return it. Elsewhere operands are
// plain, and they return `from`.

/// Pairs neighbouring columns.
AG_INLINE Tile pair_columns(Tile from, [[maybe_unused]] Tile to, [[maybe_unused]] int rows,
                            [[maybe_unused]] int columns) {
#ifdef AG_PAIRS
  for (int row = 0; row < rows; ++row) {
    for (int c = 0; c < columns; c += 2 * kLanes) {
      const Vec high = c + kLanes < columns ? load(from[row] + c + kLanes) : Vec{};
      store(to[row] + c / 2, pair_neighbours(load(from[row] + c), high));
    }
  }
  return to;
#else
  return from;
#endif
}

/// Pairs rows 2i and 2i + 1 into row i.
AG_INLINE Tile pair_rows(Tile from, [[maybe_unused]] Tile to, [[maybe_unused]] int rows,
                         [[maybe_unused]] int columns) {
#ifdef AG_PAIRS
  for (int row = 0; row < rows; row += 2) {
    for (int c = 0; c < columns; c += kLanes) {
      const Vec odd = row + 1 < rows ? load(from[row + 1] + c) : Vec{};
      store(to[row / 2] + c, pair_lanes(load(from[row] + c), odd));
    }
  }
  return to;
#else
  return from;
#endif
}

}  // namespace attention_grid::cpu::AG_TARGET
