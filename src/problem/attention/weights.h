// The dense probabilities. `problem.out` [B, H, Nq, Nk] starts with each pair's count of branches.
#pragma once

#include <cmath>

#include "core/chunk.h"
#include "core/team.h"
#include "problem/attention/problem.h"

namespace attention_grid {

template <DType kDType>
struct WriteLogits {
  using Real = RealFor<kDType>;

  Problem p;

  AG_INLINE void operator()(int64_t row, int64_t key) const {
    const RowIndex at({p.batch, p.heads, p.plan.queries}, row);
    Real& entry = *p.out.at<Real>(at.b, at.h, at.i, key);
    const Real bias = p.bias ? load_real<Real>(p.bias, at.in(p.bias, key)) : 0;
    if (entry == 0 || bias == -INFINITY) {
      entry = -INFINITY;
      return;
    }
    Real logit = static_cast<Real>(p.scale) * product(at, key);
    const auto cap = static_cast<Real>(p.softcap);
    logit = (cap != 0 ? cap * std::tanh(logit / cap) : logit) + bias;
    const auto distance =
        static_cast<int32_t>(key) - p.plan.position(at.b, static_cast<int32_t>(at.i));
    if (p.relative_bias) {
      logit +=
          *p.relative_bias.at<Real>(0, at.h, 0, p.radius + clamped(distance, -p.radius, p.radius));
    }
    if (p.slopes) logit -= *p.slopes.at<Real>(at.b, at.h) * std::abs(static_cast<Real>(distance));
    entry = entry == 1 ? logit : logit + std::log(entry);
  }

  // Eight independent sums, which a compiler may keep in a vector.
  AG_INLINE Real product(const RowIndex& at, int64_t key) const {
    const int64_t q = at.in(p.q);
    const int64_t k = p.k.offset(at.b, at.h / p.group(), key);
    const auto term = [&](int64_t d) {
      return load_real<Real>({p.q.data, kDType}, q + d * p.q.column) *
             load_real<Real>({p.k.data, kDType}, k + d * p.k.column);
    };
    Real sums[8] = {};
    int64_t d = 0;
    for (; d + 8 <= p.width; d += 8) {
      for (int lane = 0; lane < 8; ++lane) sums[lane] += term(d + lane);
    }
    for (; d < p.width; ++d) sums[0] += term(d);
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
    const Real sink = p.sinks ? *p.sinks.at<Real>(0, at.h) : -INFINITY;
    Real top = sink;
    in_turns(team, 0, p.plan.keys, [&](int32_t key) { top = greater(top, entry(key)); });
    top = team.scan(top, sink, [](Real a, Real b) { return greater(a, b); }).total;
    const auto weight = [&](Real logit) { return logit == -INFINITY ? 0 : std::exp(logit - top); };
    Real sum = 0;
    in_turns(team, 0, p.plan.keys, [&](int32_t key) { sum += entry(key) = weight(entry(key)); });
    sum = team_sum(team, sum) + weight(sink);
    if (sum != 0) in_turns(team, 0, p.plan.keys, [&](int32_t key) { entry(key) /= sum; });
  }
};

}  // namespace attention_grid
