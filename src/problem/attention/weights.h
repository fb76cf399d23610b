// The dense probabilities. `problem.out` [B, H, Nq, Nk] starts with each pair's count of branches,
// and k is stored in the dtype of q.
#pragma once

#include <cmath>

#include "core/chunk.h"
#include "core/team.h"
#include "problem/attention/problem.h"

namespace attention_grid {

/// The score of one pair, as ScoreMods works on it.
template <class Real>
struct OneScore {
  using Value = Real;

  const Problem& p;
  const RowIndex& at;
  int64_t key;
  Real& x;
  Real& saved;

  AG_INLINE static Real splat(Real a) { return a; }
  AG_INLINE static Real multiply(Real a, Real b) { return a * b; }
  AG_INLINE static Real fma(Real a, Real b, Real c) { return a * b + c; }
  AG_INLINE static Real abs(Real a) { return std::abs(a); }
  AG_INLINE static Real tanh(Real a) { return std::tanh(a); }

  AG_INLINE void map(const auto& f) const { x = f(x); }
  AG_INLINE void map_saving(const auto& f) const { x = f(x, saved); }
  AG_INLINE void chain(const auto& f) const { x *= f(saved); }

  AG_INLINE void map_by_distance(const Strided& per_head, const auto& f) const {
    x = f(x, *per_head.at<Real>(at.b, at.h), static_cast<Real>(distance()));
  }

  AG_INLINE void add_relative_bias(const ScoreMods& mods) const {
    add(*mods.relative_bias.at<Real>(0, at.h, 0, mods.relative_column(distance())));
  }

  AG_INLINE void add_bias(const Strided& bias) const {
    add(load_real<Real>(bias, at.in(bias, key)));
  }

  AG_INLINE void add(Real bias) const { x = bias == -INFINITY ? bias : x + bias; }

  AG_INLINE int32_t distance() const {
    return static_cast<int32_t>(key) - p.plan.position(at.b, static_cast<int32_t>(at.i));
  }
};

template <DType kDType>
struct WriteLogits {
  using Real = RealFor<kDType>;

  Problem p;
  ScoreConstants<Real> constants = p.mods.constants<Real>();

  AG_INLINE void operator()(int64_t row, int64_t key) const {
    const RowIndex at({p.batch, p.heads, p.plan.queries}, row);
    Real& entry = *p.out.at<Real>(at.b, at.h, at.i, key);
    Real unused = 0;
    const Real value = entry == 0 ? -INFINITY : logit(at, key, unused);
    entry = entry <= 1 ? value : value + std::log(entry);
  }

  AG_INLINE Real logit(const RowIndex& at, int64_t key, Real& saved) const {
    Real x = product(at, key);
    p.mods.apply(constants, OneScore<Real>{p, at, key, x, saved});
    return x;
  }

  // Eight independent sums, which a compiler may keep in a vector.
  AG_INLINE Real product(const RowIndex& at, int64_t key) const {
    const int64_t q = at.in(p.q);
    const int64_t k = p.kv.k.offset(at.b, at.h / p.group(), key);
    const auto term = [&](int64_t d) {
      return load_real<Real>({p.q.data, kDType}, q + d * p.q.column) *
             load_real<Real>({p.kv.k.data, kDType}, k + d * p.kv.k.column);
    };
    Real sums[8] = {};
    int64_t d = 0;
    for (; d + 8 <= p.head_dim; d += 8) {
      for (int lane = 0; lane < 8; ++lane) sums[lane] += term(d + lane);
    }
    for (; d < p.head_dim; ++d) sums[0] += term(d);
    return (sums[0] + sums[4]) + (sums[1] + sums[5]) + (sums[2] + sums[6]) + (sums[3] + sums[7]);
  }
};

template <class Real>
struct NormaliseLogits {
  Problem p;

  template <class Team>
  AG_INLINE void operator()(const Team& team, int64_t row) const {
    const RowIndex at({p.batch, p.heads, p.plan.queries}, row);
    const auto entry = [&](int32_t key) -> Real& { return *p.out.at<Real>(at.b, at.h, at.i, key); };
    const Real sink = p.mods.sinks ? *p.mods.sinks.at<Real>(0, at.h) : -INFINITY;
    Real row_max = sink;
    in_turns(team, 0, p.plan.keys, [&](int32_t key) { row_max = greater(row_max, entry(key)); });
    row_max = team.scan(row_max, sink, [](Real a, Real b) { return greater(a, b); }).total;
    const auto weight = [&](Real logit) {
      return logit == -INFINITY ? 0 : std::exp(logit - row_max);
    };
    Real sum = 0;
    in_turns(team, 0, p.plan.keys, [&](int32_t key) { sum += entry(key) = weight(entry(key)); });
    sum = team_sum(team, sum) + weight(sink);
    if (sum != 0) in_turns(team, 0, p.plan.keys, [&](int32_t key) { entry(key) /= sum; });
  }
};

}  // namespace attention_grid
