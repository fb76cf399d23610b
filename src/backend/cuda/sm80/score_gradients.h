// From a tile's scores and dP = dout . v to its probabilities P and score gradients dS.
#pragma once

#include "backend/cuda/common/across_lanes.h"
#include "backend/cuda/sm80/jobs.h"
#include "backend/cuda/sm80/scores.h"

namespace attention_grid::cuda::sm80 {

/// `terms` starts at the warp's first row.
template <int kM, int kN>
AG_DEVICE void to_probabilities(Sums<kM, kN>& scores, const QueryTerms* terms, float to_log2) {
  for_each_entry(scores, [&](int m, int n, int i) {
    const QueryTerms& row = terms[16 * m + 8 * (i / 2) + lane_row()];
    scores[m][n][i] = ptx::exp2(fmaf(scores[m][n][i] - row.row_max, to_log2, -row.log_sum));
  });
}

/// Replaces dP by P * (dP * gain - delta).
template <int kM, int kN>
AG_DEVICE void to_logit_gradients(Sums<kM, kN>& gradients, const Sums<kM, kN>& probabilities,
                                  const QueryTerms* terms, float gain) {
  for_each_entry(gradients, [&](int m, int n, int i) {
    const float delta = terms[16 * m + 8 * (i / 2) + lane_row()].delta;
    gradients[m][n][i] = probabilities[m][n][i] * fmaf(gradients[m][n][i], gain, -delta);
  });
}

/// The dP of a hidden key may be NaN, which a probability of 0 does not stop.
template <int kM, int kN>
AG_DEVICE void clear_hidden(Sums<kM, kN>& gradients, const Sums<kM, kN>& probabilities) {
  for_each_entry(gradients, [&](int m, int n, int i) {
    if (probabilities[m][n][i] == 0) gradients[m][n][i] = 0;
  });
}

/// Most pairs fall on the two ends of a relative bias, so the warp adds those up first.
template <int kN>
AG_DEVICE void add_relative_gradient(const Problem& p, const BiasGradients& to, const Pairs& pairs,
                                     const Sums<1, kN>& gradients) {
  const auto add = [&](int32_t column, float term) {
    if (term == 0) return;
    to.relative.add(to.summing, to.relative.sums.offset(0, pairs.heads[0], 0, column), term);
  };
  const Distances distance(p, pairs);
  float before = 0;
  float after = 0;
  for_each_entry(gradients, [&](int m, int n, int i) {
    const int32_t offset = distance(n, i);
    if (offset <= -p.mods.radius) {
      before += gradients[m][n][i];
    } else if (offset >= p.mods.radius) {
      after += gradients[m][n][i];
    } else {
      add(p.mods.radius + offset, gradients[m][n][i]);
    }
  });
  before = sum_across(32, before);
  after = sum_across(32, after);
  if (ptx::lane() < 2) add(ptx::lane() * 2 * p.mods.radius, ptx::lane() == 0 ? before : after);
}

template <int kN>
AG_DEVICE void add_bias_gradients(const Problem& p, const BiasGradients& to, const Pairs& pairs,
                                  const Sums<1, kN>& gradients) {
  if (to.bias.sums) {
    for_each_entry(gradients, [&](int m, int n, int i) {
      if (gradients[m][n][i] == 0) return;
      to.bias.add(to.summing, pairs.offset(to.bias.sums, n, i), gradients[m][n][i]);
    });
  }
  if (to.relative.sums) add_relative_gradient(p, to, pairs, gradients);
}

/// For a lane's sums of dS over its two rows. Inlined, it would make the widest kernel spill.
static AG_OUT_OF_LINE void add_sink_terms(const BackwardJob& job, int32_t h,
                                          const QueryTerms* terms, float upper, float lower) {
  const float sink = sink_score(job.p, job.scoring, h);
  const float term =
      sum_across(32, upper * sink_probability(terms[lane_row()], sink, job.scoring) +
                         lower * sink_probability(terms[lane_row() + 8], sink, job.scoring));
  const GradientSum& to = job.biases.sinks;
  if (ptx::lane() == 0 && term != 0) to.add(job.biases.summing, to.sums.offset(0, h), -term);
}

/// Adds the warp's sum of -w * dS, where w is the probability of each row's sink.
template <int kN>
AG_DEVICE void add_sink_gradient(const BackwardJob& job, int32_t h, const QueryTerms* terms,
                                 const Sums<1, kN>& gradients) {
  float rows[2] = {};
  for_each_entry(gradients, [&](int m, int n, int i) { rows[i / 2] += gradients[m][n][i]; });
  add_sink_terms(job, h, terms, rows[0], rows[1]);
}

}  // namespace attention_grid::cuda::sm80
