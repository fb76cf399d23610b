// A thread block for each row. It reads the row once for the maximum and the sum together, and once
// more, mostly from the L2 cache, to write the result.
#include <type_traits>

#include "backend/backend.h"
#include "backend/cuda/common/elements.h"
#include "backend/cuda/common/softmax.h"
#include "backend/cuda/team.h"
#include "problem/loss/problem.h"

namespace attention_grid::cuda {
namespace {

constexpr int32_t kNoClass = -1;

/// The sum of exp(x - row_max) over some logits x, and the first column that holds their maximum.
struct Summary {
  float row_max = -kInfinity;
  float sum = 0;
  int32_t best = 0;
};

/// exp(x - row_max), but 0 where both are -inf: that part of the row adds nothing.
AG_DEVICE float term(float x, float row_max) {
  return x == -kInfinity ? 0 : ptx::exp2((x - row_max) * kLog2E);
}

AG_DEVICE Summary merged(const Summary& a, const Summary& b) {
  const bool keeps = a.row_max > b.row_max || (a.row_max == b.row_max && a.best < b.best);
  const Summary high = keeps ? a : b;
  const Summary low = keeps ? b : a;
  return {high.row_max, fmaf(low.sum, term(low.row_max, high.row_max), high.sum), high.best};
}

AG_DEVICE float capped(float x, float softcap) {
  return softcap == 0 ? x : softcap * tanhf(x / softcap);
}

/// The row of the input that a thread's block has.
template <class Problem>
struct Row {
  const Problem& p;
  const BlockTeam& team;

  /// Calls `body(first, count, values)` for this thread's chunks of the row.
  /// They are cut at 16-byte boundaries, so an odd number of classes costs no wide loads.
  template <class Body>
  AG_DEVICE void for_each_chunk(const Body& body) const {
    const int64_t start = p.input.offset(0, 0, blockIdx.x);
    const auto elements = reinterpret_cast<uint64_t>(p.input.data) / size_of(p.input.dtype);
    const auto lead = static_cast<int32_t>((elements + start) % kChunk);
    for (int32_t edge = team.member() * kChunk - lead; edge < p.classes;
         edge += team.size() * kChunk) {
      const int32_t first = greater(edge, 0);
      const int32_t count = lesser(edge + kChunk, p.classes) - first;
      float values[kChunk];
      load_chunk(p.input, start + first * p.input.column, count, values);
      if constexpr (std::is_same_v<Problem, LossProblem>) {
        const auto softcap = static_cast<float>(p.softcap);
        AG_UNROLL
        for (float& value : values) value = capped(value, softcap);
      }
      body(first, count, values);
    }
  }

  /// Writes `value(column, x)` for each element x of the row.
  template <class Value>
  AG_DEVICE void write_row(const Value& value) const {
    for_each_chunk([&](int32_t first, int32_t count, float(&x)[kChunk]) {
      AG_UNROLL
      for (int i = 0; i < kChunk; ++i) x[i] = i < count ? value(first + i, x[i]) : 0;
      store_chunk(p.output, p.output.offset(0, 0, blockIdx.x, first), count, x);
    });
  }

  /// The column `apart` counts for the maximum, but not for the sum.
  AG_DEVICE Summary summarise(int32_t apart) const {
    Summary own;
    for_each_chunk([&](int32_t first, int32_t count, float(&x)[kChunk]) {
      const float before = own.row_max;
      AG_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        if (i >= count) x[i] = -kInfinity;
        if (x[i] > own.row_max) own = {x[i], own.sum, first + i};
      }
      float sum = 0;
      AG_UNROLL
      for (int i = 0; i < kChunk; ++i) sum += first + i == apart ? 0 : term(x[i], own.row_max);
      own.sum = fmaf(own.sum, term(before, own.row_max), sum);
    });
    return team.scan(own, Summary{}, [](Summary a, Summary b) { return merged(a, b); }).total;
  }
};

/// The sums over a row of the classes' even shares, and of share * (row_max - x).
struct Smoothing {
  float total = 0;
  float distance = 0;
};

AG_DEVICE Smoothing smooth(const Row<LossProblem>& logits, float row_max) {
  Smoothing own;
  logits.for_each_chunk([&](int32_t first, int32_t count, float(&x)[kChunk]) {
    AG_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const float share = i < count ? logits.p.even_share<float>(first + i) : 0;
      own.total += share;
      own.distance += share == 0 ? 0 : share * (row_max - x[i]);
    }
  });
  return {team_sum(logits.team, own.total), team_sum(logits.team, own.distance)};
}

// As on the CPU, the target's term stays out of the sum, so that 1 - p keeps its digits.
struct CrossEntropy {
  LossProblem p;

  AG_DEVICE void operator()(const BlockTeam& team, int64_t row) const {
    const Row<LossProblem> logits{p, team};
    const int64_t id = p.target(row);
    const bool counts = id != p.ignore_index;
    const int32_t target = counts && p.is_class(id) ? static_cast<int32_t>(id) : kNoClass;
    // This is read before the barrier in summarise(), since the gradient may replace it.
    const float stored =
        target == kNoClass ? NAN : load_element(p.input, p.input.offset(0, 0, row, target));
    const auto softcap = static_cast<float>(p.softcap);
    const Summary all = counts || p.predictions ? logits.summarise(target) : Summary{};
    const bool smooths = counts && p.smoothing != 0;
    const Smoothing even = smooths ? smooth(logits, all.row_max) : Smoothing{};
    const float share = target == kNoClass ? NAN : p.own_share<float>(target);
    const float gap = all.row_max - capped(stored, softcap);
    const float own = expf(-gap);
    if (threadIdx.x == 0) {
      if (p.predictions) p.predict(row, all.best);
      const float log_sum = log1pf(all.sum + (own - 1));
      const float loss = share * (gap + log_sum) + (even.distance + even.total * log_sum);
      if (p.losses) *p.losses.at<float>(0, 0, row) = counts ? loss : 0;
    }
    if (!p.output) return;
    const float factor = p.weight<float>(row) / (all.sum + own);
    logits.write_row([&](int32_t column, float x) {
      float gradient = column == target ? even.total * own - share * all.sum
                                        : (share + even.total) * term(x, all.row_max);
      if (smooths) gradient -= p.even_share<float>(column) * (all.sum + own);
      if (softcap != 0) gradient *= (1 - x / softcap) * (1 + x / softcap);
      return counts ? factor * gradient : 0;
    });
  }
};

struct LogSoftmax {
  LogitRows p;

  AG_DEVICE void operator()(const BlockTeam& team, int64_t /*row*/) const {
    const Row<LogitRows> logits{p, team};
    const Summary all = logits.summarise(kNoClass);
    const float log_sum = logf(all.sum);
    logits.write_row([&](int32_t /*column*/, float x) { return x - all.row_max - log_sum; });
  }
};

struct LogSoftmaxBackward {
  LogitRows p;
  Strided log_p;

  AG_DEVICE void operator()(const BlockTeam& team, int64_t row) const {
    const Row<LogitRows> logits{p, team};
    float own = 0;
    logits.for_each_chunk([&](int32_t /*first*/, int32_t /*count*/, float(&gradient)[kChunk]) {
      AG_UNROLL
      for (const float value : gradient) own += value;
    });
    const float total = team_sum(team, own);
    logits.for_each_chunk([&](int32_t first, int32_t count, float(&gradient)[kChunk]) {
      float logs[kChunk];
      load_chunk(log_p, log_p.offset(0, 0, row, first), count, logs);
      AG_UNROLL
      for (int i = 0; i < kChunk; ++i) gradient[i] = fmaf(term(logs[i], 0), -total, gradient[i]);
      store_chunk(p.output, p.output.offset(0, 0, row, first), count, gradient);
    });
  }
};

template <class Body>
void run(const Body& body, Call& call) {
  const DeviceGuard guard(call.device());
  // About four chunks for each thread, so that merging is a small part of a short row's work.
  for_each_team(body.p.rows, ceil_div(body.p.classes, 4 * kChunk), call, body);
}

// Named, since nvcc mistranslates a lambda inside an explicit specialisation.
void run_cross_entropy(const LossProblem& p, Call& call) { run(CrossEntropy{p}, call); }
void run_log_softmax(const LogitRows& p, Call& call) { run(LogSoftmax{p}, call); }

void run_log_softmax_backward(const LogitRows& p, const Strided& log_probabilities, Call& call) {
  run(LogSoftmaxBackward{p, log_probabilities}, call);
}

}  // namespace

template <>
LossKernels kernels() {
  return {run_cross_entropy, run_log_softmax, run_log_softmax_backward};
}

}  // namespace attention_grid::cuda
