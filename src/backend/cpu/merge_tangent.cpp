// The tangents of a merge and of its gradient, row by row.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/backend.h"
#include "core/chunk.h"
#include "problem/merge/tangent.h"

namespace attention_grid::cpu {
namespace {

/// One row, with a worker's scratch memory. The tensors of a part with no share are never read.
class Row {
 public:
  static int64_t scratch_size(const Merge& merge) {
    return round_up<int64_t>(5 * int64_t{merge.count} + merge.extents.columns, 8);
  }

  Row(const MergeTangent& problem, int64_t row, double* scratch)
      : p_(problem),
        count_(problem.merge.count),
        columns_(problem.merge.extents.columns),
        at_(problem.merge.extents, row),
        shares_(scratch),
        changes_(shares_ + count_),
        dots_(changes_ + 2 * count_),
        values_(dots_ + 2 * count_) {
    find_shares();
    for (int d = 0; d < p_.order; ++d) {
      const auto logit = [&](int64_t i) { return read(along(d, i).row_max); };
      lse_tangent_ = mean(logit);
      for_each_part([&](int64_t i) { change(d, i) = logit(i) - lse_tangent_; });
    }
  }

  void write_tangents(const MergePart& result) const {
    const bool twice = p_.order == 2;
    const auto term = [&](int64_t i) { return twice ? change(0, i) * change(1, i) : change(0, i); };
    const double lse = twice ? mean(term) : lse_tangent_;
    std::fill_n(values_, columns_, 0.0);
    for_each_part([&](int64_t i) {
      add(shares_[i] * (term(i) - (twice ? lse : 0)), p_.merge.parts[i].out);
      for (int d = 0; d < p_.order; ++d) {
        add(shares_[i] * (twice ? change(1 - d, i) : 1), along(d, i).out);
      }
    });
    write(result.out, 1);
    if (result.row_max) store_real(result.row_max, at_.in(result.row_max), lse);
  }

  void write_gradients(const MergePart& gradient, const MergePart* results) const {
    std::fill_n(values_, columns_, 0.0);
    add(1, gradient.out);
    double* dot_tangents = dots_ + count_;
    for_each_part([&](int64_t i) {
      dots_[i] = dot(p_.merge.parts[i].out);
      dot_tangents[i] = dot(along(0, i).out);
    });
    const double delta = mean([&](int64_t i) { return dots_[i]; }) - read(gradient.row_max);
    const double delta_tangent =
        mean([&](int64_t i) { return change(0, i) * dots_[i] + dot_tangents[i]; });
    for (int64_t i = 0; i < count_; ++i) {
      double of_out = 0;
      double of_lse = 0;
      if (shares_[i] != 0) {
        of_out = shares_[i] * change(0, i);
        of_lse = of_out * (dots_[i] - delta) + shares_[i] * (dot_tangents[i] - delta_tangent);
      }
      write(results[i].out, of_out);
      store_real(results[i].row_max, at_.in(results[i].row_max), of_lse);
    }
  }

 private:
  void find_shares() {
    const double lowest = -std::numeric_limits<double>::infinity();
    double highest = lowest;
    for (int64_t i = 0; i < count_; ++i) {
      shares_[i] = read(p_.merge.parts[i].row_max);
      highest = greater(highest, shares_[i]);
    }
    double sum = 0;
    for (int64_t i = 0; i < count_; ++i) {
      sum += shares_[i] = shares_[i] == lowest ? 0 : std::exp(shares_[i] - highest);
    }
    for_each_part([&](int64_t i) { shares_[i] /= sum; });
  }

  template <class Body>
  void for_each_part(const Body& body) const {
    for (int64_t i = 0; i < count_; ++i) {
      if (shares_[i] != 0) body(i);
    }
  }

  template <class Term>
  double mean(const Term& term) const {
    double sum = 0;
    for_each_part([&](int64_t i) { sum += shares_[i] * term(i); });
    return sum;
  }

  const MergePart& along(int d, int64_t part) const { return p_.along[d * count_ + part]; }

  /// The tangent of a part's lse less that of the merged one.
  double& change(int d, int64_t part) const { return changes_[d * count_ + part]; }

  double read(const Strided& x, int64_t column = 0) const {
    return x ? load_real<double>(x, at_.in(x, column)) : 0;
  }

  void add(double factor, const Strided& x) const {
    for (int64_t c = 0; c < columns_; ++c) values_[c] += factor * read(x, c);
  }

  double dot(const Strided& x) const {
    double sum = 0;
    for (int64_t c = 0; c < columns_; ++c) sum += values_[c] * read(x, c);
    return sum;
  }

  void write(const Strided& x, double factor) const {
    for (int64_t c = 0; c < columns_; ++c) {
      store_real(x, at_.in(x, c), factor == 0 ? 0 : factor * values_[c]);
    }
  }

  const MergeTangent& p_;
  int64_t count_;
  int64_t columns_;
  RowIndex at_;
  double* shares_;
  double* changes_;
  double* dots_;
  double* values_;
  double lse_tangent_ = 0;
};

template <class Body>
void for_each_row(const MergeTangent& problem, Call& call, const Body& body) {
  constexpr int64_t kRun = 64;
  const int64_t rows = problem.merge.extents.row_count();
  if (rows == 0) return;
  const int64_t size = Row::scratch_size(problem.merge);
  const int64_t tasks = ceil_div(rows, kRun);
  const int workers =
      call.workers_for(tasks, 100.0 * static_cast<double>(rows * size) * problem.merge.count);
  auto* scratch = call.allocate<double>(workers * size);
  call.for_each(workers, tasks, [&](int worker, int64_t task) {
    for (int64_t row = task * kRun; row < lesser((task + 1) * kRun, rows); ++row) {
      body(Row(problem, row, scratch + worker * size));
    }
  });
}

void forward(const MergeTangent& problem, const MergePart& result, Call& call) {
  for_each_row(problem, call, [&](const Row& row) { row.write_tangents(result); });
}

void backward(const MergeTangent& problem, const MergePart& gradient, const MergePart* results,
              Call& call) {
  for_each_row(problem, call, [&](const Row& row) { row.write_gradients(gradient, results); });
}

}  // namespace

template <>
MergeTangentKernels kernels() {
  return {forward, backward};
}

}  // namespace attention_grid::cpu
