#include "backend/cpu/tile/product.h"

#include "backend/cpu/tile/strips.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

enum class Result { replaces, adds, rescales };

struct Floats {
  Result result;
  const Real* keep;

  AG_INLINE static Vec step(Vec a, Vec b, Vec sum) { return dot_step(a, b, sum); }

  AG_INLINE void finish(Tile c, int /*first*/, const auto& sums) const {
    if (result == Result::replaces) {
      store_block(sums, c, [](const Real*, int, int, Vec sum) { return sum; });
    } else if (result == Result::adds) {
      store_block(sums, c, [](const Real* old, int, int, Vec sum) { return load(old) + sum; });
    } else {
      store_block(sums, c, [&](const Real* old, int, int column, Vec sum) {
        return fma(load(old), load(keep + column), sum);
      });
    }
  }
};

struct Scattered {
  Tile to;
  const int32_t* rows;
  int last;  // Of `rows`.
  Real factor;

  AG_INLINE static Vec step(Vec a, Vec b, Vec sum) { return dot_step(a, b, sum); }

  template <int Rows, int Vectors>
  AG_INLINE void finish(Tile /*c*/, int first, const Vec (&sums)[Rows][Vectors]) const {
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      Real* row = to[rows[first + r]];
      const Real* later = to[rows[lesser(first + Rows + r, last)]];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors * kLanes; v += kLanes) {
        if (v * sizeof(Real) % kCacheLine == 0) __builtin_prefetch(later + v);
        store(row + v, load(row + v) + sums[r][v / kLanes] * factor);
      }
    }
  }
};

void product(Broadcast a, Tile b, Tile c, Extent extent, Result result, const Real* keep) {
  for (int column = 0; column < extent.columns; column += kStripVectors * kLanes) {
    const Operands<Floats> x = {a,
                                b.from(0, column),
                                c.from(0, column),
                                ceil_div(extent.depth, kPair),
                                extent.ahead,
                                {result, keep == nullptr ? nullptr : keep + column}};
    all_strips<kStripVectors>(x, extent.rows, ceil_div(extent.columns - column, kLanes));
  }
}

}  // namespace

void multiply(Broadcast a, Tile b, Tile c, Extent extent) {
  product(a, b, c, extent, Result::replaces, nullptr);
}

void multiply_add(Broadcast a, Tile b, Tile c, Extent extent, const Real* keep) {
  product(a, b, c, extent, keep == nullptr ? Result::adds : Result::rescales, keep);
}

void multiply_scatter(Broadcast a, Tile b, Tile c, const int32_t* rows, Extent extent,
                      Real factor) {
  for (int column = 0; column < extent.columns; column += kStripVectors * kLanes) {
    const Operands<Scattered> x = {a,
                                   b.from(0, column),
                                   {c.data, 0},
                                   ceil_div(extent.depth, kPair),
                                   extent.ahead,
                                   {c.from(0, column), rows, extent.rows - 1, factor}};
    all_strips<kStripVectors>(x, extent.rows, ceil_div(extent.columns - column, kLanes));
  }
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
