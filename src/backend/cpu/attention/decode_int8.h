// The products of Decode for int8 rows.
#pragma once

#include "backend/cpu/attention/decode_products.h"
#include "backend/cpu/simd/int8.h"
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
template <int Queries, bool Fused>
__attribute__((noinline)) void score_int8(Stream k, Tile queries, const Real* steps, Tile scores,
                                          Prefetcher& prefetcher) {
  constexpr int kKeys = kSums / Queries;
  const Int8Format format = Int8Format::of_keys(k.channels);
  Prefetcher ahead = prefetcher;
  const int64_t scale_byte = format.scale_byte();
  Vec query_steps[kSums / kLanes];
  for (int n = 0; n < kSums; ++n) query_steps[n / kLanes][n % kLanes] = steps[n % Queries];
  for (int key = 0; key < k.count; key += kKeys) {
    Vec sums[kSums] = {};
    for (int64_t c = 0; c < k.width; c += kCodes) {
      const int64_t start = lesser<int64_t>(c, k.width - kCodes);
      const int64_t factors = k.channels + (start >> 3);
      ahead.fetch<kKeys * kCodes, kKeys * kCodes * 5 / 4>();
#pragma GCC unroll 16
      for (int j = 0; j < kKeys; ++j) {
        const Units units = read_units(k.row(key + j) + start, k.row(key + j) + factors);
#pragma GCC unroll 8
        for (int query = 0; query < Queries; ++query) {
          const Real* q = queries[query] + (c >> 1);
          Vec& sum = sums[j * Queries + query];
          sum = add_products<Fused>(units.even, load<Shorts>(q), sum);
          sum = add_products<Fused>(units.odd, load<Shorts>(q + kLanes), sum);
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
            const Vec scale = splat(load<Real>(k.row(key + j) + scale_byte));
            scales = bit_cast<Ints>(lane_numbers()) + first >= j * Queries ? scale : scales;
          }
          return __builtin_convertvector(bit_cast<Ints>(dots), Vec) * query_steps[first / kLanes] *
                 scales;
        });
  }
  prefetcher = ahead;
}

/// The weights of a block times the scales of their values, as int16 multiples of a step for each
/// query. A weight of 0 stays 0 beside a scale of NaN. Any other makes its query's step NaN.
struct RoundedWeights {
  /// `weights` has a stride of kPanel or of a proper divisor of kLanes, and is overwritten.
  AG_INLINE RoundedWeights(const Stream& v, Tile weights, int queries) : pairs(weights) {
    const int64_t scale_byte = Int8Format::of_values(v.channels).scale_byte();
    Real scales[kBlock + kLanes];
    for (int key = 0; key < v.count; ++key) scales[key] = load<Real>(v.row(key) + scale_byte);
    fill(scales + v.count, kLanes, 0);
    if (weights.stride < kLanes) {
      round_lanes(0, static_cast<int>(weights.stride), v.count, scales);
    } else {
      for (int lane = 0; lane < queries; lane += kLanes) round_lanes(lane, kLanes, v.count, scales);
    }
  }

  /// Row 2i holds the weights of keys 2i and 2i + 1, the first in the low half.
  Tile pairs;
  Real steps[kPanel];

 private:
  /// For vectors of `period` queries and as many keys as fit.
  AG_INLINE void round_lanes(int lane, int period, int count, const Real* scales) {
    static_assert(int64_t{kBlock} * 128 * 32767 <= INT32_MAX);
    const int keys = kLanes / period;
    const Ints key_of_lane = bit_cast<Ints>(lane_numbers()) >> __builtin_ctz(period);
    Vec largest = {};
    Vec spoiled = {};
    for (int key = 0; key < count; key += keys) {
      const Vec weight = load(pairs[key] + lane);
      const Ints counts = (weight != 0) & (key_of_lane < count - key);
      const Vec scaled = counts ? weight * permute(load(scales + key), key_of_lane) : Vec{};
      store(pairs[key] + lane, scaled);
      largest = maximum(largest, scaled);
      spoiled += scaled * 0;
    }
    for (int run = kLanes / 2; run >= period; run /= 2) {
      const Ints other = bit_cast<Ints>(lane_numbers()) ^ run;
      largest = maximum(largest, permute(largest, other));
      spoiled += permute(spoiled, other);
    }
    const Vec step = maximum(largest * (1.0F / 32766), splat(0x1p-125F)) + spoiled;
    store(steps + lane, step);
    const Vec factor = 1 / step;
    const auto rounded = [factor](const Real* from) {
      return bit_cast<Words>(fma(load(from), factor, splat(0x1.8p23F)));
    };
    fill(pairs[round_up(count, keys)] + lane, kLanes, 0);
    for (int key = 0; key < count; key += greater(keys, 2)) {
      store(pairs[key] + lane,
            (rounded(pairs[key] + lane) & 0xFFFF) | rounded(pairs[key + 1] + lane) << 16);
    }
  }
};

/// As weigh(), for the queries from `first` on, whose rows of `to` it overwrites. Their columns are
/// in the order of interleave_codes().
template <int Queries, bool Fused>
__attribute__((noinline)) void weigh_int8(Stream v, const RoundedWeights& weights, int first,
                                          Tile to, Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  const Tile pairs = weights.pairs.from(0, first);
  for (int64_t c = 0; c < v.width; c += kCodes) {
    const int64_t start = lesser<int64_t>(c, v.width - kCodes);
    Vec sums[Queries * 4] = {};
    for (int key = 0; key < v.count; key += 2) {
      ahead.fetch<2 * kCodes, 2 * kCodes * 5 / 4>();
      Shorts codes[4];
      interleave_codes(v.row(key) + start, v.row(key + 1) + start, codes);
#pragma GCC unroll 4
      for (int query = 0; query < Queries; ++query) {
        const auto weight = bit_cast<Shorts>(Words{} + load<uint32_t>(pairs[key] + query));
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          sums[query * 4 + i] = add_products<Fused>(codes[i], weight, sums[query * 4 + i]);
        }
      }
    }
#pragma GCC unroll 16
    for (int n = 0; n < Queries * 4; ++n) {
      store(to[first + n / 4] + c + n % 4 * kLanes,
            __builtin_convertvector(bit_cast<Ints>(in_register(sums[n])), Vec) *
                weights.steps[first + n / 4]);
    }
  }
  prefetcher = ahead;
}

/// Puts a row of sums from weigh_int8() in the order of its channels.
AG_INLINE void restore_channels(Real* sums, int width) {
  for (int c = 0; c < width; c += kCodes) {
    Real old[kCodes];
    __builtin_memcpy(old, sums + c, sizeof old);
    Real* to = sums + greater(0, lesser(c, width - kCodes));
#pragma GCC unroll 64
    for (int i = 0; i < kCodes; ++i) to[interleaved_channel(i / kLanes, i % kLanes)] = old[i];
  }
}

}  // namespace attention_grid::cpu::AG_TARGET
#endif
