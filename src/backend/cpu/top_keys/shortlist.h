// The best keys of one query so far, in rising order and in memory that does not grow with Nk.
#pragma once

#include "backend/cpu/tile/scratch.h"

namespace attention_grid::cpu::AG_TARGET {

/// Scores as integers of the same order, in which all zeros are equal and a NaN is highest.
inline constexpr Int kHighestRank = static_cast<Int>(~uint64_t{0} >> (65 - 8 * sizeof(Int)));
inline constexpr Int kNoRank = -kHighestRank - 1;

AG_INLINE Ints rank_of(Vec score) {
  const Ints magnitude = bit_cast<Ints>(score) & kHighestRank;
  const Ints rank = bit_cast<Ints>(score) < 0 ? -magnitude : magnitude;
  return magnitude > bit_cast<Int>(kInfinity) ? Ints{} + kHighestRank : rank;
}

/// Takes in every key that beats the worst of the last `wanted` best, and thins out when it is
/// full.
class Shortlist {
 public:
  /// offer() takes at most so many keys.
  static constexpr int kMostOffered = 64;

  AG_INLINE Shortlist(Arena& arena, int32_t wanted)
      : wanted_(wanted),
        full_(wanted + greater(wanted, kMostOffered)),
        ranks_(arena.take<Int>(int64_t{full_} + kMostOffered + kLanes)),
        keys_(arena.take<int32_t>(int64_t{full_} + kMostOffered + kLanes)) {}

  AG_INLINE void reset() {
    count_ = 0;
    bar_ = kNoRank;
  }

  /// The ranks of `count` keys from `first` on, in whole vectors; kNoRank for a hidden one.
  AG_INLINE void offer(const Int* ranks, int32_t first, int count) {
    const Int bar = bar_;
    int32_t end = count_;
    for (int i = 0; i < count; i += kLanes) {
      for (uint32_t lanes = lane_bits(load<Ints>(ranks + i) > bar); lanes != 0;
           lanes &= lanes - 1) {
        const int at = i + __builtin_ctz(lanes);
        ranks_[end] = ranks[at];
        keys_[end++] = first + at;
      }
    }
    count_ = end;
    if (count_ >= full_) thin_out();
  }

  /// Leaves the `wanted` best, with ties to the lower key.
  AG_INLINE void thin_out() {
    if (count_ <= wanted_) return;
    store(ranks_ + count_, Ints{} + kNoRank);
    // Bisects for a bar that exactly `wanted` ranks reach, or else for the rank of the last.
    Int low = bar_;
    Int high = kHighestRank;
    while (low < high) {
      const Int middle = (low | high) - ((low ^ high) >> 1);
      const int32_t reaching = count_above(middle - 1);
      if (reaching >= wanted_) low = middle;
      if (reaching <= wanted_) high = reaching == wanted_ ? middle : middle - 1;
    }
    int32_t ties = wanted_ - count_above(low);
    int32_t end = 0;
    for (int32_t i = 0, count = count_; i < count; ++i) {
      const Int rank = ranks_[i];
      ranks_[end] = rank;
      keys_[end] = keys_[i];
      end += rank > low ? 1 : 0;
      if (rank == low && ties-- > 0) ++end;
    }
    count_ = end;
    bar_ = low;
  }

  AG_INLINE int32_t count() const { return count_; }
  AG_INLINE const int32_t* keys() const { return keys_; }

 private:
  AG_INLINE static uint32_t lane_bits(Ints mask) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask(bit_cast<__m512i>(mask));
#else
    uint32_t bits = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      bits |= static_cast<uint32_t>(mask[lane]) & 1U << lane;
    return bits;
#endif
  }

  AG_INLINE int32_t count_above(Int bar) const {
    Ints counts = {};
#pragma GCC unroll 4
    for (int32_t i = 0; i < count_; i += kLanes) counts -= load<Ints>(ranks_ + i) > bar;
    Int total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += counts[lane];
    return static_cast<int32_t>(total);
  }

  int32_t wanted_;
  int32_t full_;
  Int* ranks_;
  int32_t* keys_;
  int32_t count_ = 0;
  Int bar_ = kNoRank;  // `wanted` earlier keys reach it, so a key must beat it.
};

}  // namespace attention_grid::cpu::AG_TARGET
