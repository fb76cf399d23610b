// The meaning of `stats`, which lets the forward kernel of one family pair with the backward
// kernel of another.
//
// Kernels hold a pair's logit as a *score* x, with logit = x * unit. Without softcap and biases,
// and with an ordinary positive scale, x is the bare product q.k and the unit is the scale.
// Otherwise x is the logit itself. A row's stats are (row_max, sum), with the sink in the sum, and
// the probability of a visible pair is
//
//     2^((x - row_max) * to_log2) / sum,    to_log2 = unit * log2(e),
//
// so that lse = row_max * unit + log(sum). `row_max` is a score at or near the row's largest.
// Subtracting it before scaling keeps huge scores exact.
#pragma once

#include <cmath>

#include "backend/cuda/ptx/numbers.h"
#include "problem/attention/dropout.h"
#include "problem/attention/problem.h"

namespace attention_grid::cuda {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kInfinity = INFINITY;

struct Scoring : ScoreConstants<float> {
  bool bare = false;  ///< Whether the score is q.k itself.
  float unit = 1;
  float inverse_unit = 1;
  float to_log2 = kLog2E;
  float dropout_gain = 1;
};

inline Scoring scoring_of(const Problem& p) {
  Scoring scoring{p.mods.constants<float>()};
  scoring.bare = p.mods.only_scales() && p.mods.scale > 1e-6 && p.mods.scale < 1e6;
  scoring.unit = scoring.bare ? scoring.scale : 1;
  scoring.inverse_unit = 1 / scoring.unit;
  scoring.to_log2 = static_cast<float>((scoring.bare ? p.mods.scale : 1) * 1.4426950408889634);
  scoring.dropout_gain = static_cast<float>(Dropout::gain(p.dropout));
  return scoring;
}

/// A row that sees nothing has a sum of 0, whatever its maximum.
struct alignas(8) RowStats {
  float row_max = 0;
  float sum = 0;
};

/// What a term of 1 beside the score `from` is worth beside the score `to` >= `from`.
AG_DEVICE float rebase(const Scoring& scoring, float from, float to) {
  return from == -kInfinity ? 0 : ptx::exp2((from - to) * scoring.to_log2);
}

AG_DEVICE float sink_score(const Problem& p, const Scoring& scoring, int32_t h) {
  return __fmul_rn(*p.mods.sinks.at<const float>(0, h), scoring.inverse_unit);
}

/// Ends the softmax of a query row, given its stats over the visible keys. Returns the factor that
/// turns the row's weighted values into its output, sink and dropout gain included. The one thread
/// per row that passes `writes` stores `lse` and `stats`.
AG_DEVICE float finish_row(const Problem& p, const Scoring& scoring, int64_t b, int32_t h,
                           int32_t row, RowStats stats, bool writes) {
  if (stats.sum == 0) stats.row_max = -kInfinity;
  float factor = scoring.dropout_gain;
  if (p.mods.sinks) {
    const float sink = sink_score(p, scoring, h);
    const float row_max = fmaxf(stats.row_max, sink);
    const float kept = rebase(scoring, stats.row_max, row_max);
    factor *= kept;
    stats = {row_max, fmaf(stats.sum, kept, rebase(scoring, sink, row_max))};
  }
  if (writes && p.lse)
    *p.lse.at<float>(b, h, row) = fmaf(stats.row_max, scoring.unit, logf(stats.sum));
  if (writes && p.stats) {
    *p.stats.at<float>(b, h, row, 0) = stats.row_max;
    *p.stats.at<float>(b, h, row, 1) = stats.sum;
  }
  return stats.sum == 0 ? 0 : factor * ptx::reciprocal(stats.sum);
}

}  // namespace attention_grid::cuda
