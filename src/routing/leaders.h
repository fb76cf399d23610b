// The best tokens so far, and the exact solution of the soft top-k over all tokens so far.
#pragma once

#include <cmath>

#include "portable/reals.h"
#include "routing/problem.h"

namespace attention_grid::routing {

AG_INLINE double score_of(const Routing& r, int64_t b, int32_t token) {
  return load_real<double>(r.scores, r.scores.offset(b, 0, 0, token));
}

/// exp((score - reference) / epsilon), also between equal infinities.
AG_INLINE double ratio(const Routing& r, double score, double reference) {
  return score == reference ? 1 : std::exp((score - reference) / r.epsilon);
}

/// The first `saturated` leaders have weight 1. The other tokens share `mass`: each has `gain`
/// times the ratio of its score to `reference`.
struct Solution {
  int32_t saturated = 0;
  double reference = 0;
  double gain = 0;
  double mass = 0;
};

class Leaders {
 public:
  /// `storage` holds twice `capacity` entries.
  AG_INLINE Leaders(const Routing& r, int64_t b, int32_t* storage, int32_t capacity)
      : r_(r), b_(b), tokens_(storage), spare_(storage + capacity), capacity_(capacity) {}

  AG_INLINE int32_t count() const { return count_; }
  AG_INLINE int32_t operator[](int32_t rank) const { return tokens_[rank]; }

  /// The highest score among the tokens that have dropped out, which never falls.
  AG_INLINE double rest_top() const { return rest_top_; }
  AG_INLINE bool has_rest() const { return rest_sum_ != 0; }

  /// Merges in later tokens, `first` + sorted[i], and calls `dropped(token)` for each that leaves.
  template <class Dropped>
  AG_INLINE void take_in(int32_t first, const int32_t* sorted, int32_t count,
                         const Dropped& dropped) {
    int32_t old = 0;
    for (int32_t rank = 0; rank < count_ + count; ++rank) {
      const int32_t fresh = rank - old;
      const bool keeps =
          fresh == count || (old < count_ && !(score_of(r_, b_, first + sorted[fresh]) >
                                               score_of(r_, b_, tokens_[old])));
      const int32_t token = keeps ? tokens_[old++] : first + sorted[fresh];
      if (rank < capacity_) {
        spare_[rank] = token;
        continue;
      }
      const double score = score_of(r_, b_, token);
      if (score > rest_top_) {
        rest_sum_ *= ratio(r_, rest_top_, score);
        rest_top_ = score;
      }
      rest_sum_ += ratio(r_, score, rest_top_);
      dropped(token);
    }
    count_ = lesser(count_ + count, capacity_);
    int32_t* merged = spare_;
    spare_ = tokens_;
    tokens_ = merged;
  }

  // With m tokens saturated the best of the others has weight (k - m) / sum. If that is at most 1
  // for some m, it is for all larger ones, and the solution has the least such m.
  AG_INLINE Solution solve() const {
    Solution solution = {count_};
    if (!has_rest() && r_.k >= count_) return solution;
    double reference = rest_top_;
    double sum = rest_sum_;
    for (int32_t m = count_ - 1; m >= 0; --m) {
      const double score = score_of(r_, b_, tokens_[m]);
      sum = 1 + sum * ratio(r_, reference, score);
      reference = score;
      if (r_.k - m > sum) break;
      if (m <= r_.k) solution = {m, reference, (r_.k - m) / sum, r_.k - m};
    }
    return solution;
  }

  AG_INLINE double weight(const Solution& solution, int32_t rank) const {
    if (rank < solution.saturated) return 1;
    return solution.gain * ratio(r_, score_of(r_, b_, tokens_[rank]), solution.reference);
  }

 private:
  const Routing& r_;
  int64_t b_;
  int32_t* tokens_;
  int32_t* spare_;
  int32_t capacity_;
  int32_t count_ = 0;
  double rest_top_ = -INFINITY;
  double rest_sum_ = 0;
};

}  // namespace attention_grid::routing
