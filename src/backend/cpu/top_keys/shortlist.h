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
        keys_(arena.take<Int>(int64_t{full_} + kMostOffered + kLanes)) {}

  AG_INLINE void reset() {
    count_ = 0;
    bar_ = kNoRank;
  }

  /// Takes `count` later keys in whole vectors, with kNoRank for a hidden one.
  AG_INLINE void offer(const Int* ranks, const Int* keys, int count) {
    int32_t end = count_;
    for (int i = 0; i < count; i += kLanes) {
      const Ints some = load<Ints>(ranks + i);
      end = append(end, some, load<Ints>(keys + i), some > bar_);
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
    for (int32_t i = 0, count = count_; i < count; i += kLanes) {
      const Ints some = load<Ints>(ranks_ + i);
      Ints kept = some > low;
      for (uint32_t tied = lane_bits(some == low); tied != 0 && ties > 0;
           tied &= tied - 1, --ties) {
        kept[__builtin_ctz(tied)] = -1;
      }
      end = append(end, some, load<Ints>(keys_ + i), kept);
    }
    count_ = end;
    bar_ = low;
  }

  AG_INLINE int32_t count() const { return count_; }
  AG_INLINE const Int* keys() const { return keys_; }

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

  /// Writes the lanes that are `kept` from place `end` on, and returns the new end. It may
  /// overwrite a whole vector there.
  AG_INLINE int32_t append(int32_t end, Ints ranks, Ints keys, Ints kept) const {
    uint32_t lanes = lane_bits(kept);
#if defined(__AVX512F__)
    store(ranks_ + end,
          _mm512_mask_compress_epi32(bit_cast<__m512i>(ranks), lanes, bit_cast<__m512i>(ranks)));
    store(keys_ + end,
          _mm512_mask_compress_epi32(bit_cast<__m512i>(keys), lanes, bit_cast<__m512i>(keys)));
    return end + __builtin_popcount(lanes);
#else
    for (; lanes != 0; lanes &= lanes - 1, ++end) {
      ranks_[end] = ranks[__builtin_ctz(lanes)];
      keys_[end] = keys[__builtin_ctz(lanes)];
    }
    return end;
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
  Int* keys_;
  int32_t count_ = 0;
  Int bar_ = kNoRank;  // `wanted` earlier keys reach it, so a key must beat it.
};

}  // namespace attention_grid::cpu::AG_TARGET
