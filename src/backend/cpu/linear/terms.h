// Sums over tasks, in an order that does not depend on the threads.
#pragma once

#include "backend/cpu/linear/chunk.h"
#include "core/scratch.h"
#include "problem/attention/problem.h"

namespace attention_grid::cpu::AG_TARGET::linear {

/// A gradient of which several tasks each find a term. It is where they put them.
class Terms {
 public:
  /// Each head of `sum` has `count` terms. With `adds`, a task comes back to its term.
  Terms(const LinearProblem& p, const Strided& sum, int32_t heads, int width, int32_t count,
        bool adds, Call& call)
      : tensor(sum), sum_(sum), heads_(heads), width_(width), count_(count) {
    if (sum && (count > 1 || (adds && sum.dtype != kRealDType))) {
      tensor = allocate_tensor(kRealDType, p.tokens(int64_t{heads} * count, width), call);
    }
  }

  /// Adds them up in order, for the visible tokens.
  void finish(const LinearProblem& p, Call& call) const {
    if (tensor.data == sum_.data) return;
    const int64_t tasks = p.sequences.count() * heads_;
    const double cost =
        16.0 * static_cast<double>(p.tokens(heads_, 1).row_count()) * count_ * (width_ + 32);
    const int32_t runs = greater(1, lesser(p.sequences.longest / kRun, kMostRuns));
    call.for_each(call.workers_for(tasks * runs, cost), tasks * runs, [&](int, int64_t task) {
      const Sequence s = p.sequences[task / runs / heads_];
      const int64_t head = task / runs % heads_;
      const int64_t length = s.end - s.begin;
      const int64_t run = task % runs;
      for (int64_t t = length * run / runs; t < length * (run + 1) / runs; ++t) {
        const auto token = static_cast<int32_t>(s.begin + t);
        if (p.sequences.is_visible(s.b, token)) add_up(s.b, head, token);
      }
    });
  }

  Strided tensor;

 private:
  static constexpr int32_t kRun = 64;
  static constexpr int32_t kMostRuns = 64;

  void add_up(int64_t b, int64_t head, int32_t token) const {
    Real total[kMaxHeadDim];
    const int width = width_;
    for (int32_t i = 0; i < count_; ++i) {
      const Real* term = tensor.at<Real>(b, head * count_ + i, token);
      int c = 0;
      for (; c + kLanes <= width; c += kLanes) {
        store(total + c, i == 0 ? load(term + c) : load(total + c) + load(term + c));
      }
      for (; c < width; ++c) total[c] = i == 0 ? term[c] : total[c] + term[c];
    }
    const int64_t offset = sum_.offset(b, head, token);
    store_rows({total, 0}, {sum_, &offset, 1, width});
  }

  Strided sum_;
  int32_t heads_;
  int width_;
  int32_t count_;
};

}  // namespace attention_grid::cpu::AG_TARGET::linear
