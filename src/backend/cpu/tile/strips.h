// The register blocks of a matrix product, for any arithmetic on 32-bit lanes.
//
// An `Arithmetic` has a static step(a, b, sum), and finish(c, row, sums), which writes the block
// that starts at `row`.
#pragma once

#include "backend/cpu/tile/product.h"

namespace attention_grid::cpu::AG_TARGET {

/// The products prefetch one byte for so many scalar steps, which memory keeps up with.
inline constexpr int kStepsPerByte = 16;

/// A block needs so many sums to hide the latency of a step.
inline constexpr int kFewestSums = kPair == 2 ? 12 : 8;

template <int Vectors>
inline constexpr int kStripRows = greater(kFewestSums / Vectors,
                                          2 * Vectors <= kStripVectors ? 8 : 6);

/// Copies bits, where `splat` would do arithmetic on a pair.
AG_INLINE Vec broadcast(const void* from) { return bit_cast<Vec>(Ints{} + load<Int>(from)); }

template <class Arithmetic>
struct Operands {
  Broadcast a;
  Tile b;
  Tile c;
  int depth;  ///< In lanes.
  PrefetchQueue* ahead;
  Arithmetic arithmetic;
};

/// Stores `combine(old, row, column, sum)` for each vector of a block.
template <int Rows, int Vectors>
AG_INLINE void store_block(const Vec (&sums)[Rows][Vectors], Tile c, const auto& combine) {
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      Real* at = c[r] + v * kLanes;
      store(at, combine(at, r, v * kLanes, sums[r][v]));
    }
  }
}

/// `count` register blocks of Rows by Vectors, one below the other from row `first`.
template <int Rows, int Vectors, class Arithmetic>
__attribute__((noinline)) void strips(const Operands<Arithmetic>& operands, int first, int count) {
  const Operands<Arithmetic> x = operands;
  const int64_t bytes = int64_t{x.depth} * Rows * Vectors * kLanes / kStepsPerByte;
  for (int row = first; count > 0; --count, row += Rows) {
    if (x.ahead != nullptr) x.ahead->fetch(bytes);
    Vec sums[Rows][Vectors] = {};
    const Real* a = x.a.data + row * x.a.row;
    const Real* b = x.b.data;
#pragma GCC unroll 4
    for (int d = x.depth; d > 0; --d, a += x.a.depth, b += x.b.stride) {
      Vec right[Vectors];
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        const Vec left = broadcast(a + r * x.a.row);
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) sums[r][v] = Arithmetic::step(left, right[v], sums[r][v]);
      }
    }
    x.arithmetic.finish(x.c.from(row), row, sums);
  }
}

/// All rows of `vectors` vectors of columns, or of the first `Vectors`.
template <int Vectors>
void all_strips(const auto& x, int rows, int vectors) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return all_strips<Vectors - 1>(x, rows, vectors);
  }
  constexpr int kRows = kStripRows<Vectors>;
  int whole = rows / kRows;
  int rest = rows % kRows;
  // Blocks of one or two rows are slower still than two small ones.
  if (whole > 0 && (rest == 1 || rest == 2)) {
    --whole;
    rest += kRows;
  }
  if (whole > 0) strips<kRows, Vectors>(x, 0, whole);
  if constexpr (kRows > 8) {
    if (rest >= 8 && rest != 9 && rest != 10) {
      strips<8, Vectors>(x, rows - rest, 1);
      rest -= 8;
    }
  }
  if (rest > 8) {
    strips<5, Vectors>(x, rows - rest, 1);
    rest -= 5;
  } else if (rest > 5) {
    strips<4, Vectors>(x, rows - rest, 1);
    rest -= 4;
  }
  if (rest == 5) strips<5, Vectors>(x, rows - rest, 1);
  if (rest == 4) strips<4, Vectors>(x, rows - rest, 1);
  if (rest == 3) strips<3, Vectors>(x, rows - rest, 1);
  if (rest == 1 || rest == 2) strips<1, Vectors>(x, rows - rest, rest);
}

}  // namespace attention_grid::cpu::AG_TARGET
