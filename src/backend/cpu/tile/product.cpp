#include "backend/cpu/tile/product.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// The products prefetch one byte for so many scalar steps, which memory keeps up with.
constexpr int kStepsPerByte = 16;

/// A block needs at least eight sums to hide the latency of a multiply-add.
template <int Vectors>
constexpr int kStripRows = 2 * Vectors <= kStripVectors ? 8 : 6;

/// Copies bits, where `splat` would do arithmetic on a pair.
AG_INLINE Vec broadcast(const Real* from) { return bit_cast<Vec>(Ints{} + load<Int>(from)); }

enum class Result { replaces, adds, rescales };

struct Operands {
  Broadcast a;
  Tile b;
  Tile c;
  int depth;
  Result result;
  const Real* keep;
  PrefetchQueue* ahead;
};

template <int Rows, int Vectors>
AG_INLINE void finish(const Vec (&sums)[Rows][Vectors], Tile c, const auto& combine) {
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      Real* at = c[r] + v * kLanes;
      store(at, combine(at, v, sums[r][v]));
    }
  }
}

/// `count` register blocks of Rows by Vectors, one below the other from row `first`.
template <int Rows, int Vectors>
__attribute__((noinline)) void strips(const Operands& operands, int first, int count) {
  const Operands x = operands;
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
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const Vec left = broadcast(a + r * x.a.row);
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) sums[r][v] = dot_step(left, right[v], sums[r][v]);
      }
    }
    const Tile c = x.c.from(row);
    if (x.result == Result::replaces) {
      finish(sums, c, [](const Real*, int, Vec sum) { return sum; });
    } else if (x.result == Result::adds) {
      finish(sums, c, [](const Real* old, int, Vec sum) { return load(old) + sum; });
    } else {
      finish(sums, c, [&](const Real* old, int v, Vec sum) {
        return fma(load(old), load(x.keep + v * kLanes), sum);
      });
    }
  }
}

template <int Vectors>
void panel(const Operands& x, int rows) {
  constexpr int kRows = kStripRows<Vectors>;
  int whole = rows / kRows;
  int rest = rows % kRows;
  // Blocks of one or two rows are slower still than two small ones.
  if (whole > 0 && (rest == 1 || rest == 2)) {
    --whole;
    rest += kRows;
  }
  if (whole > 0) strips<kRows, Vectors>(x, 0, whole);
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

template <int Vectors = kStripVectors>
AG_INLINE void panel_of(int vectors, const Operands& x, int rows) {
  if (vectors >= Vectors) return panel<Vectors>(x, rows);
  if constexpr (Vectors > 1) panel_of<Vectors - 1>(vectors, x, rows);
}

void product(Broadcast a, Tile b, Tile c, Extent extent, Result result, const Real* keep) {
  for (int column = 0; column < extent.columns; column += kStripVectors * kLanes) {
    panel_of(ceil_div(extent.columns - column, kLanes),
             {a, b.from(0, column), c.from(0, column), ceil_div(extent.depth, kPair), result,
              keep == nullptr ? nullptr : keep + column, extent.ahead},
             extent.rows);
  }
}

}  // namespace

void multiply(Broadcast a, Tile b, Tile c, Extent extent) {
  product(a, b, c, extent, Result::replaces, nullptr);
}

void multiply_add(Broadcast a, Tile b, Tile c, Extent extent, const Real* keep) {
  product(a, b, c, extent, keep == nullptr ? Result::adds : Result::rescales, keep);
}

double multiply_add_probe(int64_t rounds) {
  constexpr int kChains = kStripRows<kStripVectors> * kStripVectors;
  volatile Real opaque = 0.5;
  const Vec factor = splat(opaque);
  Vec sums[kChains];
  for (Vec& sum : sums) sum = splat(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Vec& sum : sums)
      sum = kPair == 2 ? dot_step(factor, factor, sum) : dot_step(sum, factor, factor);
  }
  Vec total = {};
  for (const Vec sum : sums) total += sum;
  for (int lane = 0; lane < kLanes; ++lane) opaque = total[lane];
  return static_cast<double>(rounds) * kChains * kLanes * kPair * 2;
}

}  // namespace attention_grid::cpu::AG_TARGET
