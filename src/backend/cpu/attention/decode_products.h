// The two products of Decode, with the head dimension across the lanes.
#pragma once

#include "backend/cpu/attention/decode_prefetch.h"
#include "backend/cpu/simd/elements.h"
#include "backend/cpu/tile/strips.h"

namespace attention_grid::cpu::AG_TARGET {

/// Rows are read two vectors at a time.
inline constexpr int kStep = 2 * kLanes;

/// Independent sums in registers: enough to hide the latency of a multiply-add.
inline constexpr int kSums = greater(8, kLanes);

/// How many rows ahead `score` prefetches into the first-level cache.
inline constexpr int kNear = 8;
inline constexpr int kSpareRows = kSums + kNear;

/// Rows of k or v. A last step that would pass the end of a row ends with the row instead, and
/// reads some columns a second time. Rows that are narrower than a step have products of their own.
struct Stream {
  const intptr_t* rows;  ///< Their addresses. kSpareRows more are rows of zeros.
  int count;
  int width;     ///< The columns that may be read.
  int channels;  ///< Those that belong to the row.

  AG_INLINE const char* row(int key) const { return bytes_at(rows[key]); }
  AG_INLINE int64_t start_of(int64_t step) const { return lesser<int64_t>(step, width - kStep); }
};

struct Step {
  Vec first;
  Vec second;
};

/// Of bf16 it gives the even elements and then the odd ones, which needs no shuffle.
template <class Element>
AG_INLINE Step read_step(const char* bytes) {
  const auto* from = reinterpret_cast<const Element*>(bytes);
#ifndef AG_DOUBLE
  if constexpr (std::is_same_v<Element, Bf16>) {
    const auto pairs = load<Words>(from);
    return {bit_cast<Vec>(pairs << 16), bit_cast<Vec>(pairs & 0xFFFF0000)};
  }
#endif
  return {read(from), read(from + kLanes)};
}

/// Whether the products take two elements to a lane: neighbouring columns of k and of q, and the
/// values and weights of neighbouring keys.
template <class Element>
inline constexpr bool kInPairs = kPair == 2 && std::is_same_v<Element, Bf16>;

template <int Odd, std::size_t... I>
AG_INLINE Vec paired(Shorts a, Shorts b, std::index_sequence<I...> /*elements*/) {
  return bit_cast<Vec>(__builtin_shufflevector(a, b, (I / 2 * 2 + Odd + I % 2 * sizeof...(I))...));
}

/// As read_step(), for the same columns of two rows of bf16.
AG_INLINE Step read_paired_step(const char* first, const char* second) {
  constexpr auto kElements = std::make_index_sequence<sizeof(Vec) / 2>{};
  const auto a = load<Shorts>(first);
  const auto b = load<Shorts>(second);
  return {paired<0>(a, b, kElements), paired<1>(a, b, kElements)};
}

/// Stores kSums scores, key after key. `vector(first)` gives those from number `first` on.
template <int Queries>
AG_INLINE void put_scores(Tile scores, const auto& vector) {
  Real spread[kSums];
  Real* dots = scores.stride == Queries ? scores.data : spread;
#pragma GCC unroll 4
  for (int first = 0; first < kSums; first += kLanes) store(dots + first, vector(first));
  for (int j = 0; j < kSums / Queries && dots == spread; ++j) {
    __builtin_memcpy(scores[j], spread + j * Queries, Queries * sizeof(Real));
  }
}

/// scores[key][query] for `Queries` queries. It may write up to kSums rows past the last key.
template <class Element, int Queries>
__attribute__((noinline)) void score(Stream k, Tile queries, Tile scores, Prefetcher& prefetcher) {
  constexpr int kKeys = kSums / Queries;
  constexpr int64_t kSize = sizeof(Element);
  constexpr bool kPairs = kInPairs<Element>;
  Prefetcher ahead = prefetcher;
  for (int key = 0; key < k.count; key += kKeys) {
    Vec sums[kSums] = {};
    for (int64_t c = 0; c < k.width; c += kStep) {
      ahead.fetch<kKeys * kStep * kSize>();
      Step steps[kKeys];
#pragma GCC unroll 16
      for (int j = 0; j < kKeys; ++j) {
        __builtin_prefetch(k.row(key + j + kNear) + c * kSize);
        const char* from = k.row(key + j) + k.start_of(c) * kSize;
        steps[j] = kPairs ? Step{load(from), {}} : read_step<Element>(from);
      }
#pragma GCC unroll 16
      for (int n = 0; n < (kPairs ? 1 : 2) * Queries; ++n) {
        const int query = n % Queries;
        const int half = n / Queries;
        const Vec q = in_register(load(queries[query] + (kPairs ? c / 2 : c) + half * kLanes));
#pragma GCC unroll 16
        for (int j = 0; j < kKeys; ++j) {
          Vec& sum = sums[j * Queries + query];
          const Vec part = half == 0 ? steps[j].first : steps[j].second;
          sum = kPairs ? dot_step(part, q, sum) : fma(part, q, sum);
        }
      }
    }
    put_scores<Queries>(
        scores.from(key), [&](int first)
                              __attribute__((always_inline)) { return sum_each(sums + first); });
  }
  prefetcher = ahead;
}

/// Values are weighed this many keys at a time, so that they are read almost in address order.
inline constexpr int kWeighedKeys = 32;

template <class Element, int Queries, int Steps = kSums / 2 / Queries>
AG_INLINE void weigh_columns(const Stream& v, int first, int64_t column, Tile weights, Tile to,
                             Prefetcher& ahead) {
  constexpr int kVectors = 2 * Steps;
  constexpr int64_t kSize = sizeof(Element);
  constexpr bool kPairs = kInPairs<Element>;
  constexpr int kKeys = kPairs ? 2 : 1;
  const int count = lesser(kWeighedKeys, v.count - first);
  for (; column + (Steps - 1) * kStep < v.width; column += Steps * kStep) {
    const auto place = [&](int n) { return to[n / kVectors] + column + n % kVectors * kLanes; };
    Vec sums[Queries * kVectors];
#pragma GCC unroll 16
    for (int n = 0; n < Queries * kVectors; ++n) sums[n] = load(place(n));
    const int64_t last = v.start_of(column + (Steps - 1) * kStep) - column;
    const Real* weight = weights[first];
    for (int key = 0; key < count; key += kKeys, weight += kKeys * weights.stride) {
      ahead.fetch<kKeys * Steps * kStep * kSize>();
      const char* row = v.row(first + key) + column * kSize;
      const char* next = v.row(first + key + kKeys - 1) + column * kSize;
#pragma GCC unroll 8
      for (int s = 0; s < Steps; ++s) {
        const int64_t at = (s + 1 < Steps ? s * kStep : last) * kSize;
        const Step step =
            kPairs ? read_paired_step(row + at, next + at) : read_step<Element>(row + at);
#pragma GCC unroll 8
        for (int query = 0; query < Queries; ++query) {
          Vec* sum = sums + query * kVectors + 2 * s;
          const Vec w = broadcast(weight + query);
          sum[0] = kPairs ? dot_step(step.first, w, sum[0]) : fma(step.first, w, sum[0]);
          sum[1] = kPairs ? dot_step(step.second, w, sum[1]) : fma(step.second, w, sum[1]);
        }
      }
    }
#pragma GCC unroll 16
    for (int n = 0; n < Queries * kVectors; ++n) store(place(n), sums[n]);
  }
  if constexpr (Steps > 1)
    weigh_columns<Element, Queries, Steps / 2>(v, first, column, weights, to, ahead);
}

#ifdef AG_PAIRS
/// Pairs the weights of each even key with those of the next, in the row of the first. Both tiles
/// have a stride of kPanel or of a proper divisor of kLanes, and room past the last key.
AG_INLINE void pair_weights(Tile from, Tile to, int keys, int queries) {
  fill(from[keys], from.stride, 0);
  for (int key = 0; key < keys; key += greater<int>(kLanes / from.stride, 2)) {
    for (int lane = 0; lane < queries; lane += kLanes) {
      store(to[key] + lane, pair_lanes(load(from[key] + lane), load(from[key + 1] + lane)));
    }
  }
}
#endif

/// Adds the values, weighted by weights[key][query], to the row of `to` of each of the queries.
template <class Element, int Queries>
__attribute__((noinline)) void weigh(Stream v, Tile weights, Tile to, Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  for (int key = 0; key < v.count; key += kWeighedKeys) {
    weigh_columns<Element, Queries>(v, key, 0, weights, to, ahead);
  }
  prefetcher = ahead;
}

}  // namespace attention_grid::cpu::AG_TARGET
