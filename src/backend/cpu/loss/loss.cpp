// One worker takes a row from memory once, into a copy that stays in its cache for the maximum, the
// exponentials and the result. No sum depends on the number of threads.
#include "backend/backend.h"
#include "backend/cpu/simd/math.h"
#include "backend/cpu/tile/rows.h"
#include "backend/cpu/tile/scratch.h"
#include "problem/loss/problem.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// Independent chains of maxima or sums, and the columns of one step of them all.
constexpr int kChains = 4;
constexpr int kStep = kChains * kLanes;

/// A long sum moves into double precision after each run of this many columns.
constexpr int kRun = 32 * kStep;

/// A row's scalar work takes as long as this many more columns would.
constexpr int kRowOverhead = 256;

constexpr int kTaskElements = 16384;

/// Combines the lanes of `x` in a tree, whose result is in each lane.
template <int Run = kLanes / 2>
AG_INLINE Vec across_lanes(Vec x, const auto& combine) {
  x = combine(alternate<Run, 0>(x, x), alternate<Run, 1>(x, x));
  if constexpr (Run > 1) return across_lanes<Run / 2>(x, combine);
  return x;
}

/// A row of a matrix in the arithmetic's type, padded to whole steps.
class Row {
 public:
  Row(Arena& arena, int32_t classes)
      : classes_(classes), padded_(round_up(classes, kStep)), data_(arena.take<Real>(padded_)) {}

  Real& operator[](int32_t column) const { return data_[column]; }
  Vec vector(int32_t column) const { return load(data_ + column); }

  void read(const Strided& matrix, int64_t row, Real padding) const {
    const int64_t offset = matrix.offset(0, 0, row);
    load_rows({matrix, &offset, 1, classes_}, {data_, 0});
    pad(padding);
  }

  void pad(Real padding) const {
    for (int32_t c = classes_ - classes_ % kLanes; c < padded_; c += kLanes) {
      store(data_ + c, first_lanes(classes_ - c) ? vector(c) : splat(padding));
    }
  }

  /// It stores a whole vector, since the load of one would wait for the store of a single lane.
  void set(int32_t column, Real value) const {
    const int32_t lane = column % kLanes;
    const Ints is_it = first_lanes(lane + 1) & ~first_lanes(lane);
    store(data_ + column - lane, is_it ? splat(value) : vector(column - lane));
  }

  void write(const Strided& matrix, int64_t row, Real factor = 1) const {
    const int64_t offset = matrix.offset(0, 0, row);
    store_rows({data_, 0}, {matrix, &offset, 1, classes_}, &factor);
  }

  void clear() const { fill(data_, padded_, 0); }

  /// NaNs are passed over: they show in the sum.
  Real largest() const {
    Vec row_maxes[kChains];
    for (Vec& row_max : row_maxes) row_max = splat(-kInfinity);
    for (int32_t c = 0; c < padded_; c += kStep) {
#pragma GCC unroll 4
      for (int i = 0; i < kChains; ++i)
        row_maxes[i] = maximum(vector(c + i * kLanes), row_maxes[i]);
    }
    for (int i = 1; i < kChains; ++i) row_maxes[0] = maximum(row_maxes[i], row_maxes[0]);
    const Vec numbers = row_maxes[0] > -kInfinity ? row_maxes[0] : splat(-kInfinity);
    return across_lanes(numbers, [](Vec a, Vec b) { return maximum(a, b); })[0];
  }

  /// The first column that holds `row_max`, or 0 in a row of NaN.
  int32_t find(Real row_max) const {
    int32_t c = 0;
    for (; c + kStep < padded_; c += kStep) {
      Ints found = {};
#pragma GCC unroll 4
      for (int i = 0; i < kChains; ++i) found |= vector(c + i * kLanes) == row_max;
      if (any(found)) break;
    }
    while (c < classes_ && data_[c] != row_max) ++c;
    return c < classes_ ? c : 0;
  }

  /// The sum of `term(x)` over the vectors x, which it may change.
  AG_INLINE Real sum(const auto& term) const {
    Real* const data = data_;
    double total = 0;
    for (int32_t first = 0; first < padded_; first += kRun) {
      const int32_t end = lesser(first + kRun, padded_);
      Vec sums[kChains] = {};
      for (int32_t c = first; c < end; c += kStep) {
#pragma GCC unroll 4
        for (int i = 0; i < kChains; ++i) sums[i] += term(data + c + i * kLanes);
      }
      for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
      total += across_lanes(sums[0], [](Vec a, Vec b) { return a + b; })[0];
    }
    return static_cast<Real>(total);
  }

  /// Replaces each vector by `value(column)`.
  AG_INLINE void assign(const auto& value) const {
    for (int32_t c = 0; c < padded_; c += kLanes) store(data_ + c, value(c));
  }

 private:
  int32_t classes_;
  int32_t padded_;
  Real* data_;
};

/// Calls `body(copies, row)`, in which `copies` are `count` Rows of the worker's own.
AG_INLINE void for_each_row(const LogitRows& p, int count, Call& call, const auto& body) {
  const int64_t row_cost = int64_t{p.classes} + kRowOverhead;
  const int64_t task_rows = ceil_div(int64_t{kTaskElements}, row_cost);
  const int64_t tasks = ceil_div(p.rows, task_rows);
  const int workers = call.workers_for(tasks, 16.0 * static_cast<double>(p.rows * row_cost));
  const Row* copies = make_workers<Row>(call, workers * count, p.classes);
  call.for_each(workers, tasks, [&](int worker, int64_t task) {
    [[maybe_unused]] const FlushToZero flush;
    const int64_t end = lesser(p.rows, (task + 1) * task_rows);
    for (int64_t row = task * task_rows; row < end; ++row) {
      body(copies + int64_t{worker} * count, row);
    }
  });
}

/// The classes' even shares of a smoothed loss, which all rows have in common.
struct Smoothing {
  const Row* shares = nullptr;
  Real total = 0;

  Smoothing(const LossProblem& p, Call& call) {
    if (p.smoothing == 0) return;
    shares = make_workers<Row>(call, 1, p.classes);
    shares->clear();
    for (int32_t c = 0; c < p.classes; ++c) (*shares)[c] = p.even_share<Real>(c);
    total = shares->sum([](Real* at) { return load(at); });
  }

  /// The sum of share * (row_max - x). A class with no share may be ruled out.
  Real distance(const Row& x, Real row_max) const {
    return x.sum([first = &x[0], row_max, this](Real* at) {
      const Vec share = shares->vector(static_cast<int32_t>(at - first));
      return share == 0 ? Vec{} : share * (row_max - load(at));
    });
  }
};

/// Caps the logits x, and leaves the derivative of the cap in `slopes`.
void cap(const LossProblem& p, const Row& x, const Row& slopes) {
  const auto softcap = static_cast<Real>(p.softcap);
  x.assign([&x, &slopes, softcap, inverse = 1 / softcap](int32_t c) {
    const Vec t = tanh(x.vector(c) * inverse);
    store(&slopes[c], (1 - t) * (1 + t));
    return t * softcap;
  });
  x.pad(-kInfinity);
}

/// Returns the loss. The target's term stays out of the sum, so that 1 - p, which is both the
/// gradient there and nearly the loss, keeps its digits when the model is sure.
Real score(const LossProblem& p, const Smoothing& smoothing, const Row* copies, int64_t row,
           int32_t target, Real row_max) {
  const Row& x = copies[0];
  const Real distance = smoothing.shares != nullptr ? smoothing.distance(x, row_max) : 0;
  const Real gap = row_max - x[target];
  x.set(target, -kInfinity);
  const Real others = x.sum([row_max, exp = Exponential()](Real* at) {
    const Vec term = exp(load(at) - row_max);
    store(at, term);
    return term;
  });
  const Real own = scalar_exp(-gap);
  const Real share = p.own_share<Real>(target);
  if (p.output) {
    Real factor = p.weight<Real>(row) / (others + own);
    if (smoothing.shares == nullptr) {
      x.set(target, -others);
      factor *= share;
    } else {
      x.assign([&x, &shares = *smoothing.shares, all = share + smoothing.total, sum = others + own](
                   int32_t c) { return x.vector(c) * all - shares.vector(c) * sum; });
      x[target] += smoothing.total * own - share * others;
    }
    if (p.softcap != 0) x.assign([=](int32_t c) { return x.vector(c) * copies[1].vector(c); });
    x.write(p.output, row, factor);
  }
  const auto log_sum = static_cast<Real>(__builtin_log1p(others + (own - 1)));
  return share * (gap + log_sum) + (distance + smoothing.total * log_sum);
}

void cross_entropy(const LossProblem& p, Call& call) {
  const Smoothing smoothing(p, call);
  for_each_row(p, p.softcap != 0 ? 2 : 1, call, [&](const Row* x, int64_t row) {
    const int64_t target = p.target(row);
    const bool counts = target != p.ignore_index;
    Real loss = 0;
    if (counts || p.predictions) {
      x->read(p.input, row, -kInfinity);
      if (p.softcap != 0) cap(p, x[0], x[1]);
      const Real row_max = x->largest();
      if (p.predictions) p.predict(row, x->find(row_max));
      if (counts) loss = score(p, smoothing, x, row, static_cast<int32_t>(target), row_max);
    }
    if (p.losses) *p.losses.at<Real>(0, 0, row) = loss;
    if (p.output && !counts) {
      x->clear();
      x->write(p.output, row);
    }
  });
}

void log_softmax(const LogitRows& p, Call& call) {
  for_each_row(p, 1, call, [&p](const Row* x, int64_t row) {
    x->read(p.input, row, -kInfinity);
    const Real row_max = x->largest();
    const Real log_sum = scalar_log(
        x->sum([row_max, exp = Exponential()](Real* at) { return exp(load(at) - row_max); }));
    x->assign([=](int32_t c) { return x->vector(c) - row_max - log_sum; });
    x->write(p.output, row);
  });
}

void log_softmax_backward(const LogitRows& p, const Strided& log_probabilities, Call& call) {
  for_each_row(p, 2, call, [&](const Row* copies, int64_t row) {
    const Row gradient = copies[0];
    const Row log_p = copies[1];
    gradient.read(p.input, row, 0);
    log_p.read(log_probabilities, row, -kInfinity);
    const Real total = gradient.sum([](Real* at) { return load(at); });
    gradient.assign([=, exp = Exponential()](int32_t c) {
      return fma(exp(log_p.vector(c)), splat(-total), gradient.vector(c));
    });
    gradient.write(p.output, row);
  });
}

}  // namespace

template <>
LossKernels kernels() {
  return {cross_entropy, log_softmax, log_softmax_backward};
}

}  // namespace attention_grid::cpu::AG_TARGET
