// The products of Decode for int8 rows.
#pragma once

#include "backend/cpu/attention/decode_products.h"
#include "backend/cpu/simd/math.h"

#ifndef AG_DOUBLE
namespace attention_grid::cpu::AG_TARGET {

/// Rounds a query to int16 in place, in the order of the Units that score_int8 reads, and returns
/// its step. The step is large enough that no product with a key leaves 32 bits, so the products
/// are exact. It is NaN for a query that is not finite.
AG_INLINE Real round_query(Real* query, int width) {
  constexpr Real kLargestInt = 32766;
  constexpr Real kLargestTotal = 0.99F * 0x1p31F / (128 * Int8Format::kLargestFactor);
  Vec largests = {};
  Vec totals = {};
  for (int c = 0; c < width; c += kLanes) {
    largests = maximum(largests, abs(load(query + c)));
    totals += abs(load(query + c)) * (1 / kLargestTotal);
  }
  Real step = 0x1p-120F;
  Real total = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    step = greater(step, largests[lane] * (1 / kLargestInt));
    total += totals[lane];
  }
  const bool finite = __builtin_isfinite(total) != 0;
  step = finite ? greater(step, total) : total - total;  // NOLINT(misc-redundant-expression)

  // A float from 1.5 * 2^23 on has a rounded integer in its low bits.
  alignas(kCacheLine) uint32_t integers[kMaxHeadDim + kCodes];
  for (int c = 0; c < width; c += kLanes) {
    store(integers + c, finite ? load(query + c) * (1 / step) + 0x1.8p23F : Vec{});
  }
  for (int c = 0; c < width; c += kCodes) {
    // The channels that the last vector of codes reads a second time count for nothing.
    const int start = greater(0, lesser(c, width - kCodes));
    for (int lane = 0; lane < kLanes; ++lane) {
      const int first = start + lane * Int8Format::kGroup;
      const bool counts = c <= first && first < width;
      for (int odd = 0; odd < 2; ++odd) {
        const uint32_t* pair = integers + first + odd;
        store(query + c / 2 + odd * kLanes + lane, counts ? (pair[0] & 0xFFFF) | pair[2] << 16 : 0);
      }
    }
  }
  return step;
}

/// As score(), for queries from round_query() and their `steps`.
template <int Queries>
__attribute__((noinline)) void score_int8(Stream k, Tile queries, const Real* steps, Tile scores) {
  constexpr int kKeys = kSums / Queries;
  const Int8Format format = Int8Format::of_keys(k.channels);
  const Prefetcher<kCodes, kKeys, lesser(kKeys, 4)> ahead(k, k.width);
  Vec query_steps[kSums / kLanes];
  for (int n = 0; n < kSums; ++n) query_steps[n / kLanes][n % kLanes] = steps[n % Queries];
  for (int key = 0; key < k.count; key += kKeys) {
    const char* rows[kKeys];
#pragma GCC unroll 16
    for (int j = 0; j < kKeys; ++j) rows[j] = k.data + lesser(key + j, k.count - 1) * k.stride;
    Vec sums[kSums] = {};
    for (int c = 0; c < k.width; c += kCodes) {
      const int start = lesser(c, k.width - kCodes);
      const int factors = format.factor_byte(start);
#pragma GCC unroll 16
      for (int j = 0; j < kKeys; ++j) {
        ahead.fetch(ahead.address(key, j, c));
        const Units units = read_units(rows[j] + start, rows[j] + factors);
#pragma GCC unroll 8
        for (int query = 0; query < Queries; ++query) {
          const Real* q = queries[query] + c / 2;
          Vec& sum = sums[j * Queries + query];
          sum = in_register(bit_cast<Vec>(bit_cast<Ints>(sum) +
                                          multiply_shorts(units.even, load<Shorts>(q)) +
                                          multiply_shorts(units.odd, load<Shorts>(q + kLanes))));
        }
      }
    }
    put_scores<Queries>(
        scores.from(key), [&](int first) __attribute__((always_inline)) {
          const Vec dots = reduce_each(sums + first, [](Vec a, Vec b) {
            return bit_cast<Vec>(bit_cast<Ints>(a) + bit_cast<Ints>(b));
          });
          Vec scales = {};
#pragma GCC unroll 16
          for (int j = first / Queries; j * Queries < first + kLanes; ++j) {
            const Vec scale = splat(load<Real>(rows[j] + format.scale_byte()));
            scales = bit_cast<Ints>(lane_numbers()) + first >= j * Queries ? scale : scales;
          }
          return __builtin_convertvector(bit_cast<Ints>(dots), Vec) * query_steps[first / kLanes] *
                 scales;
        });
  }
}

/// As weigh(). The scale of each value goes into its weights.
template <int Queries>
__attribute__((noinline)) void weigh_int8(Stream v, Tile weights, Tile to) {
  const int64_t scale_byte = Int8Format::of_values(v.channels).scale_byte();
  for (int first = 0; first < v.count; first += kWeighedKeys) {
    Real scaled[kWeighedKeys * Queries];
    for (int key = first; key < lesser(first + kWeighedKeys, v.count); ++key) {
      const auto scale = load<Real>(v.data + key * v.stride + scale_byte);
#pragma GCC unroll 8
      for (int query = 0; query < Queries; ++query) {
        scaled[(key - first) * Queries + query] = weights[key][query] * scale;
      }
    }
    weigh_columns<Code, Queries>(v, first, 0, {scaled, Queries}, to);
  }
}

}  // namespace attention_grid::cpu::AG_TARGET
#endif
