// The steps of a softmax, on one vector of lanes of a tile.
#pragma once

#include "backend/cpu/simd/math.h"
#include "backend/cpu/tile/product.h"

namespace attention_grid::cpu::AG_TARGET {

/// What exponentials are taken relative to. A row that has seen nothing must not give inf - inf.
AG_INLINE Vec origin_at(Vec row_max) { return row_max == -kInfinity ? Vec{} : row_max; }

AG_INLINE Vec column_maximum(Tile scores, int count) {
  const Vec start = splat(-kInfinity);
  constexpr int kChains = 4;
  Vec row_maxes[kChains] = {start, start, start, start};
  int key = 0;
  for (; key + kChains <= count; key += kChains) {
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) row_maxes[i] = maximum(row_maxes[i], load(scores[key + i]));
  }
  for (; key < count; ++key) row_maxes[0] = maximum(row_maxes[0], load(scores[key]));
  return maximum(maximum(row_maxes[0], row_maxes[1]), maximum(row_maxes[2], row_maxes[3]));
}

/// Replaces each logit by its exponential relative to `origin`, and returns their sum.
AG_INLINE Vec exponentiate(Tile column, int count, Vec origin, const auto& exp) {
  // One exponential is a long chain of dependent steps, so several go in step.
  constexpr int kWays = 4;
  Vec total = {};
  int key = 0;
  for (; key + kWays <= count; key += kWays) {
    Vec x[kWays];
#pragma GCC unroll 8
    for (int i = 0; i < kWays; ++i) x[i] = load(column[key + i]) - origin;
#pragma GCC unroll 8
    for (int i = 0; i < kWays; ++i) x[i] = exp(x[i]);
    Vec some = x[0];
#pragma GCC unroll 8
    for (int i = 0; i < kWays; ++i) {
      store(column[key + i], x[i]);
      if (i > 0) some += x[i];
    }
    total += some;
  }
  for (; key < count; ++key) {
    const Vec e = exp(load(column[key]) - origin);
    total += e;
    store(column[key], e);
  }
  return total;
}

}  // namespace attention_grid::cpu::AG_TARGET
