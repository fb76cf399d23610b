// The products of Decode for rows that are narrower than a step, one query at a time. They read
// whole vectors, and so past the end of a row.
#pragma once

#include "backend/cpu/attention/decode_products.h"

namespace attention_grid::cpu::AG_TARGET {

/// As score(), for a query whose columns are in their own order.
template <class Element>
__attribute__((noinline)) void score_narrow(Stream k, const Real* query, Tile scores,
                                            Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  for (int key = 0; key < k.count; key += kSums) {
    Vec sums[kSums] = {};
    for (int c = 0; c < k.width; c += kLanes) {
      ahead.fetch<sizeof(Element) * kSums * kLanes>();
      const Vec q = load(query + c);
      const Ints own = first_lanes(k.channels - c);
#pragma GCC unroll 16
      for (int j = 0; j < kSums; ++j) {
        const Vec x = read(reinterpret_cast<const Element*>(k.row(key + j)) + c);
        sums[j] = fma(bit_cast<Vec>(bit_cast<Ints>(x) & own), q, sums[j]);
      }
    }
    put_scores<1>(
        scores.from(key), [&](int first)
                              __attribute__((always_inline)) { return sum_each(sums + first); });
  }
  prefetcher = ahead;
}

/// As weigh(), but it overwrites `to`, and a weight of 0 keeps even a NaN out of the sum.
template <class Element>
__attribute__((noinline)) void weigh_narrow(Stream v, Tile weights, Real* to,
                                            Prefetcher& prefetcher) {
  constexpr int kChains = 4;
  Prefetcher ahead = prefetcher;
  for (int key = v.count; key % kChains != 0; ++key) *weights[key] = 0;
  for (int c = 0; c < v.width; c += kLanes) {
    Vec sums[kChains] = {};
    for (int key = 0; key < v.count; key += kChains) {
      ahead.fetch<sizeof(Element) * kChains * kLanes>();
#pragma GCC unroll 4
      for (int j = 0; j < kChains; ++j) {
        const Vec weight = splat(*weights[key + j]);
        const Vec x = read(reinterpret_cast<const Element*>(v.row(key + j)) + c);
        sums[j] = fma(weight != 0 ? x : Vec{}, weight, sums[j]);
      }
    }
    store(to + c, (sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  prefetcher = ahead;
}

}  // namespace attention_grid::cpu::AG_TARGET
