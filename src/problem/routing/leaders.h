// The best tokens so far, and the exact solution of the soft top-k over all tokens so far.
#pragma once

#include <cmath>

#include "core/reals.h"
#include "core/team.h"
#include "plan/bits.h"
#include "problem/routing/problem.h"

namespace attention_grid::routing {

AG_INLINE double score_of(const Routing& r, int64_t b, int32_t token) {
  return load_real<double>(r.scores, r.scores.offset(b, 0, 0, token));
}

/// exp((score - reference) / epsilon), also between equal infinities.
AG_INLINE double ratio(const Routing& r, double score, double reference) {
  return score == reference ? 1 : std::exp((score - reference) / r.epsilon);
}

/// Some tokens: their highest score, and the sum of their ratios to it.
struct Crowd {
  double top = -INFINITY;
  double sum = 0;
};

AG_INLINE Crowd join(const Routing& r, Crowd a, Crowd b) {
  const Crowd low = a.top > b.top ? b : a;
  const Crowd high = a.top > b.top ? a : b;
  return {high.top, high.sum + low.sum * ratio(r, low.top, high.top)};
}

/// The first `saturated` leaders have weight 1. The other tokens share `mass`: each has `gain`
/// times the ratio of its score to `reference`.
struct Solution {
  int32_t saturated = 0;
  double reference = 0;
  double gain = 0;
  double mass = 0;
};

/// Each member of the team has its own copy, and all make each change and each solve() together.
template <class Team>
class Leaders {
 public:
  /// `storage` holds twice `capacity` entries.
  AG_INLINE Leaders(const Team& team, const Routing& r, int64_t b, int32_t* storage,
                    int32_t capacity)
      : team_(team),
        r_(r),
        b_(b),
        tokens_(storage),
        spare_(storage + capacity),
        capacity_(capacity) {}

  AG_INLINE int32_t count() const { return count_; }
  AG_INLINE int32_t operator[](int32_t rank) const { return tokens_[rank]; }

  /// The highest score among the tokens that have dropped out, which never falls.
  AG_INLINE double rest_top() const { return rest_.top; }

  /// Merges in later tokens, `first` + sorted[i], and calls `dropped(token)` for each that leaves.
  /// A member writes one run of ranks, and finds by bisection how many old leaders come before it.
  template <class Dropped>
  AG_INLINE void take_in(int32_t first, const int32_t* sorted, int32_t count,
                         const Dropped& dropped) {
    const auto overtakes = [&](int32_t fresh, int32_t old) {
      const double score = score_of(r_, b_, first + sorted[fresh]);
      return !(score <= score_at(old)) && !std::isnan(score_at(old));  // A NaN is highest.
    };
    const int32_t begin = run_start(team_, team_.member(), count_ + count);
    const int32_t end = run_start(team_, team_.member() + 1, count_ + count);
    int32_t old = first_where({greater(begin - count, 0), lesser(begin, count_)},
                              [&](int32_t i) { return overtakes(begin - 1 - i, i); });
    Crowd leaving;
    for (int32_t rank = begin; rank < end; ++rank) {
      const int32_t fresh = rank - old;
      const bool keeps = fresh == count || (old < count_ && !overtakes(fresh, old));
      const int32_t token = keeps ? tokens_[old++] : first + sorted[fresh];
      if (rank < capacity_) {
        spare_[rank] = token;
      } else {
        leaving = join(r_, leaving, {score_of(r_, b_, token), 1});
        dropped(token);
      }
    }
    rest_ = join(r_, rest_, scan(leaving).total);
    count_ = lesser(count_ + count, capacity_);
    int32_t* merged = spare_;
    spare_ = tokens_;
    tokens_ = merged;
  }

  // With m tokens saturated the best of the others has weight (k - m) / sum. If that is at most 1
  // for some m, it is for all larger ones, and the solution has the least such m. The members take
  // runs of m from the last down.
  AG_INLINE Solution solve() const {
    const Solution all_saturated = {count_};
    if (rest_.sum == 0 && r_.k >= count_) return all_saturated;
    const int32_t end = count_ - run_start(team_, team_.member(), count_);
    const int32_t begin = count_ - run_start(team_, team_.member() + 1, count_);
    Crowd own;
    for (int32_t m = end - 1; begin > 0 && m >= begin; --m) own = join(r_, own, {score_at(m), 1});

    Crowd others = join(r_, rest_, scan(own).before);
    Solution best = all_saturated;
    for (int32_t m = end - 1; m >= begin; --m) {
      others = join(r_, others, {score_at(m), 1});
      if (r_.k - m > others.sum) break;
      if (m <= r_.k) best = {m, others.top, (r_.k - m) / others.sum, r_.k - m};
    }
    const auto least = [](Solution a, Solution b) { return b.saturated < a.saturated ? b : a; };
    return team_.scan(best, all_saturated, least).total;
  }

  AG_INLINE double weight(const Solution& solution, int32_t rank) const {
    if (rank < solution.saturated) return 1;
    return solution.gain * ratio(r_, score_at(rank), solution.reference);
  }

 private:
  AG_INLINE double score_at(int32_t rank) const { return score_of(r_, b_, tokens_[rank]); }

  AG_INLINE Scanned<Crowd> scan(Crowd own) const {
    return team_.scan(own, Crowd{}, [&](Crowd a, Crowd b) { return join(r_, a, b); });
  }

  const Team& team_;
  const Routing& r_;
  int64_t b_;
  int32_t* tokens_;
  int32_t* spare_;
  int32_t capacity_;
  int32_t count_ = 0;
  Crowd rest_;
};

}  // namespace attention_grid::routing
