// The online softmax over a consumer thread's two rows of scores.
#pragma once

#include "backend/cuda/common/across_lanes.h"
#include "backend/cuda/common/softmax.h"
#include "backend/cuda/sm90/tile.h"

namespace attention_grid::cuda::sm90 {

/// Up to this exponent, x * to_log2 - row_max * to_log2 is one instruction and off by under 2^-14.
/// Beyond it the maximum is subtracted first.
inline constexpr float kLargeExponent = 1024;

class Softmax {
 public:
  AG_DEVICE void reset() {
    row_max_[0] = row_max_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0;
    large_ = false;
  }

  /// Turns scores into weights. If it returns true, which it does for a whole warp, the maxima have
  /// moved and all that was summed before must be multiplied by `factors`.
  template <int kCount>
  AG_DEVICE bool absorb(float (&scores)[kCount], float to_log2, float (&factors)[2]) {
    // Four chains, since each instruction of one waits for the last.
    float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
    AG_UNROLL
    for (int i = 4; i < kCount; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], scores[i]);
    const float peak[2] = {fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])};
    const bool moved =
        ptx::ballot(fmaxf(peak[0] - row_max_[0], peak[1] - row_max_[1]) * to_log2 > kHeadroom) != 0;
    if (moved) raise_row_maxes(peak, to_log2, factors);

    float bases[2];
    AG_UNROLL
    for (int r = 0; r < 2; ++r) bases[r] = row_max_[r] == -kInfinity ? 0 : row_max_[r];
    if (large_) {
      AG_UNROLL
      for (int i = 0; i < kCount; ++i) scores[i] -= bases[row_of(i)];
      bases[0] = bases[1] = 0;
    }
    const float offsets[2] = {-bases[0] * to_log2, -bases[1] * to_log2};
    AG_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], to_log2, offsets[row_of(i)]));
      sum_[row_of(i)] += scores[i];
    }
    return moved;
  }

  /// A warp-wide call.
  AG_DEVICE RowStats stats(int r) const { return {row_max_[r], sum_across(kRowLanes, sum_[r])}; }

  /// 0, which the compiler cannot know before all weights are summed.
  AG_DEVICE uint32_t late_zero() const { return sum_[0] + sum_[1] < 0; }

 private:
  /// A maximum stays until a weight would pass 2^kHeadroom, so most tiles rescale nothing.
  static constexpr float kHeadroom = 6;

  AG_DEVICE void raise_row_maxes(const float (&peak)[2], float to_log2, float (&factors)[2]) {
    bool large = false;
    AG_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float row_max = fmaxf(row_max_[r], max_across(kRowLanes, peak[r]));
      factors[r] = row_max == row_max_[r] ? 1 : ptx::exp2((row_max_[r] - row_max) * to_log2);
      sum_[r] *= factors[r];
      row_max_[r] = row_max;
      large = large || (row_max != -kInfinity && fabsf(row_max) * to_log2 > kLargeExponent);
    }
    large_ = ptx::ballot(large) != 0;
  }

  float row_max_[2];
  float sum_[2];  ///< Over this lane's columns only.
  bool large_;
};

}  // namespace attention_grid::cuda::sm90
