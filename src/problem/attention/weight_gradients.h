// The gradient of the dense probabilities, straight from the definition. `problem.out` holds them.
#pragma once

#include "core/broadcast.h"
#include "core/scratch.h"
#include "core/team.h"
#include "problem/attention/weights.h"

namespace attention_grid {

/// The gradient of each logit, and of each row's sink. A probability of 0 passes nothing on.
template <class Real>
struct DifferentiateRow {
  Strided weights;
  Strided upstream;
  Extents scores;
  Strided of_logits;
  Strided of_sinks;

  template <class Team>
  AG_INLINE void operator()(const Team& team, int64_t row) const {
    const RowIndex at(scores, row);
    const auto keys = static_cast<int32_t>(scores.columns);
    const auto weight = [&](int32_t key) { return *weights.at<Real>(at.b, at.h, at.i, key); };
    const auto term = [&](int32_t key, Real less) {
      return weight(key) == 0 ? 0
                              : weight(key) * (*upstream.at<Real>(at.b, at.h, at.i, key) - less);
    };
    Real mean = 0;
    Real total = 0;
    in_turns(team, 0, keys, [&](int32_t key) {
      mean += term(key, 0);
      total += weight(key);
    });
    mean = team_sum(team, mean);
    total = team_sum(team, total);
    in_turns(team, 0, keys,
             [&](int32_t key) { *of_logits.at<Real>(at.b, at.h, at.i, key) = term(key, mean); });
    if (team.member() == 0) *of_sinks.at<Real>(at.b, at.h, at.i) = (total - 1) * mean;
  }
};

/// Sums `terms` along the axes on which `own` is 1.
template <class Real>
struct SumBroadcast {
  Strided terms;
  Extents all;
  Strided sums;
  Extents own;

  AG_INLINE void operator()(int64_t row, int64_t column) const {
    const RowIndex at(own, row);
    const Extents rest = {all.batch / own.batch, all.heads / own.heads, all.rows / own.rows,
                          all.columns / own.columns};
    double sum = 0;
    for (int64_t other = 0; other < rest.row_count(); ++other) {
      const Real* start = terms.at<Real>(at.b, at.h, at.i) + RowIndex(rest, other).in(terms);
      for (int64_t j = 0; j < rest.columns; ++j) sum += start[(column + j) * terms.column];
    }
    *sums.at<Real>(at.b, at.h, at.i, column) = static_cast<Real>(sum);
  }
};

/// One entry of the relative bias. The outermost take all keys beyond them.
template <class Real>
struct SumBin {
  Problem p;
  Strided of_logits;
  Strided bins;

  AG_INLINE void operator()(int64_t h, int64_t bin) const {
    double sum = 0;
    for (int64_t b = 0; b < p.batch; ++b) {
      for (int32_t i = 0; i < p.plan.queries; ++i) {
        const int64_t key = p.plan.position(b, i) + bin - p.mods.radius;
        const int64_t end =
            bin == 2 * p.mods.radius ? p.plan.keys : lesser<int64_t>(key + 1, p.plan.keys);
        for (int64_t j = bin == 0 ? 0 : greater<int64_t>(key, 0); j < end; ++j) {
          sum += *of_logits.at<Real>(b, h, i, j);
        }
      }
    }
    *bins.at<Real>(0, h, 0, bin) = static_cast<Real>(sum);
  }
};

/// From the gradient of a logit to that of its scaled product.
template <DType kDType>
struct ChainScoreMods {
  WriteLogits<kDType> logits;
  Strided of_logits;

  AG_INLINE void operator()(int64_t row, int64_t key) const {
    using Real = RealFor<kDType>;
    const Problem& p = logits.p;
    const RowIndex at({p.batch, p.heads, p.plan.queries}, row);
    Real& slope = *of_logits.at<Real>(at.b, at.h, at.i, key);
    if (slope == 0) return;
    Real saved = 0;
    logits.logit(at, key, saved);
    ScoreMods::differentiate(logits.constants, OneScore<Real>{p, at, key, slope, saved});
  }
};

/// result[i] = scale * the sum over j of slopes[i, j] * other[j], for the heads that share it.
template <class Real>
struct SumProducts {
  Strided slopes;
  Strided other;
  int32_t count;
  int32_t result_group;  ///< How many heads of `slopes` each head of the result takes,
  int32_t other_group;   ///< and how many share each head of `other`.
  Real scale;
  Strided result;
  Extents extents;

  AG_INLINE void operator()(int64_t row, int64_t column) const {
    const RowIndex at(extents, row);
    Real sum = 0;
    for (int64_t h = at.h * result_group; h < (at.h + 1) * result_group; ++h) {
      const int64_t start = other.offset(at.b, h / other_group, 0, column);
      for (int32_t j = 0; j < count; ++j) {
        const Real slope = *slopes.at<Real>(at.b, h, at.i, j);
        if (slope != 0) sum += slope * load_real<Real>(other, start + j * other.row);
      }
    }
    store_real<Real>(result, at.in(result, column), scale * sum);
  }
};

template <class Policy, DType kDType>
void differentiate_weights(const Problem& p, const Gradients& g, Call& call) {
  using Real = RealFor<kDType>;
  const int32_t queries = p.plan.queries;
  const int32_t keys = p.plan.keys;
  const Extents scores = {p.batch, p.heads, queries, keys};
  const Extents rows = {p.batch, p.heads, queries, 1};
  const Strided of_logits = allocate_tensor(p.out.dtype, scores, call);
  const Strided of_sinks = allocate_tensor(p.out.dtype, rows, call);
  Policy policy(call);
  policy.for_each_team(scores.row_count(), keys, 50.0 * keys,
                       DifferentiateRow<Real>{p.out, g.out, scores, of_logits, of_sinks});

  const auto sum = [&](const Strided& terms, Extents all, const Strided& sums) {
    const Extents own = own_extents(sums, all);
    policy.for_each(own.row_count(), own.columns, 200, SumBroadcast<Real>{terms, all, sums, own});
  };
  if (g.bias) sum(of_logits, scores, g.bias);
  if (g.sinks) sum(of_sinks, rows, g.sinks);
  if (g.relative_bias) {
    policy.for_each(p.heads, 2 * p.mods.radius + 1, 50.0 * queries,
                    SumBin<Real>{p, of_logits, g.relative_bias});
  }
  if (p.mods.saves()) {
    policy.for_each(scores.row_count(), keys, 1000, ChainScoreMods<kDType>{{p}, of_logits});
  }

  const auto scale = static_cast<Real>(p.mods.scale);
  const Extents of_q = {p.batch, p.heads, queries, p.head_dim};
  policy.for_each(of_q.row_count(), p.head_dim, 20.0 * keys,
                  SumProducts<Real>{of_logits, p.kv.k, keys, 1, p.group(), scale, g.q, of_q});
  Strided by_key = of_logits;
  by_key.row = of_logits.column;
  by_key.column = of_logits.row;
  const Extents of_k = {p.batch, p.kv_heads, keys, p.head_dim};
  policy.for_each(of_k.row_count(), p.head_dim, 20.0 * queries,
                  SumProducts<Real>{by_key, p.q, queries, p.group(), 1, scale, g.k, of_k});
}

}  // namespace attention_grid
