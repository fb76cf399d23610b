// The running softmax of a warp's rows over one tile of keys after another.
#pragma once

#include <cfloat>

#include "backend/cuda/common/across_lanes.h"
#include "backend/cuda/common/softmax.h"
#include "backend/cuda/sm80/product.h"

namespace attention_grid::cuda::sm80 {

/// Row r of a lane is row 8r + lane_row() of the warp; four lanes share it.
///
/// A row's maximum moves only when some score of the warp exceeds its own by a factor of 2^kSlack,
/// so most tiles skip the rescaling of the output. Below kLarge, score * to_log2 - row_max *
/// to_log2 is one multiply-add whose error 16-bit results do not show. Otherwise, and always when
/// `kExact`, the maximum is subtracted first.
template <int kM, bool kExact>
class OnlineSoftmax {
 public:
  AG_DEVICE explicit OnlineSoftmax(float to_log2) : to_log2_(to_log2) {
    // A finite start keeps inf - inf out of rows that have seen nothing yet.
    AG_UNROLL
    for (RowStats& row : rows_) row.row_max = -FLT_MAX;
  }

  /// Replaces the scores by their weights, and rescales `out` to match.
  template <int kKeys, int kN>
  AG_DEVICE void absorb(Sums<kM, kKeys>& scores, Sums<kM, kN>& out) {
    float peaks[2 * kM];
    AG_UNROLL
    for (int r = 0; r < 2 * kM; ++r) peaks[r] = scores[r / 2][0][r % 2 * 2];
    for_each_entry(scores, [&](int m, int n, int i) {
      peaks[2 * m + i / 2] = fmaxf(peaks[2 * m + i / 2], scores[m][n][i]);
    });
    bool moves = false;
    AG_UNROLL
    for (int r = 0; r < 2 * kM; ++r) moves |= (peaks[r] - rows_[r].row_max) * to_log2_ > kSlack;
    if (ptx::ballot(moves) != 0) move_row_maxes(peaks, out);

    float offsets[2 * kM];
    AG_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      offsets[r] = rows_[r].row_max * to_log2_;
      if (kExact || fabsf(offsets[r]) > kLarge) {
        offsets[r] = 0;
        AG_UNROLL
        for (int c = 0; c < 2 * kKeys; ++c)
          scores[r / 2][c / 2][r % 2 * 2 + c % 2] -= rows_[r].row_max;
      }
    }

    for_each_entry(scores, [&](int m, int n, int i) {
      const int r = 2 * m + i / 2;
      scores[m][n][i] = ptx::exp2(fmaf(scores[m][n][i], to_log2_, -offsets[r]));
      rows_[r].sum += scores[m][n][i];
    });
  }

  /// A warp-wide call.
  AG_DEVICE RowStats total(int r) const {
    return {rows_[r].row_max, sum_across(kRowLanes, rows_[r].sum)};
  }

 private:
  static constexpr float kSlack = 4;
  static constexpr float kLarge = 256;

  template <int kN>
  AG_DEVICE void move_row_maxes(const float (&peaks)[2 * kM], Sums<kM, kN>& out) {
    float factors[2 * kM];
    AG_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      const float row_max = fmaxf(rows_[r].row_max, max_across(kRowLanes, peaks[r]));
      factors[r] = ptx::exp2((rows_[r].row_max - row_max) * to_log2_);
      rows_[r] = {row_max, rows_[r].sum * factors[r]};
    }
    for_each_entry(out, [&](int m, int n, int i) { out[m][n][i] *= factors[2 * m + i / 2]; });
  }

  float to_log2_;
  RowStats rows_[2 * kM];
};

}  // namespace attention_grid::cuda::sm80
