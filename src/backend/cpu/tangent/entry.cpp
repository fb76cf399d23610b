// The table, and the steps that go row by row.
#include "backend/cpu/tangent/entry.h"

#include "backend/backend.h"
#include "backend/cpu/attention/entry.h"
#include "backend/cpu/tangent/softmax.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// A row of the weights has any length, so rows are read in stretches.
constexpr int kStretch = 512;

struct Row {
  int64_t b;
  int64_t head;
  int64_t index;
  int32_t width;

  AG_INLINE Real& entry(const Strided& tensor, int column = 0) const {
    return *tensor.at<Real>(b, head, index, column);
  }

  /// Calls `body(x, y, first, count)` on each stretch of this row in two tensors.
  AG_INLINE void for_each_stretch(const Strided& a, const Strided& b_tensor,
                                  const auto& body) const {
    alignas(64) Real x[kStretch];
    alignas(64) Real y[kStretch];
    const int64_t offsets[] = {a.offset(b, head, index), b_tensor.offset(b, head, index)};
    for (int32_t first = 0; first < width; first += kStretch) {
      const int count = lesser(kStretch, width - first);
      load_rows({a, offsets, 1, count, first}, {x, 0});
      load_rows({b_tensor, offsets + 1, 1, count, first}, {y, 0});
      body(x, y, first, count);
    }
  }

  /// Where a value is 0, its gradient may be anything, as that of an entropy is.
  Real dot(const Strided& values, const Strided& gradient) const {
    Vec sum = {};
    for_each_stretch(values, gradient, [&sum](const Real* x, const Real* y, int32_t, int count) {
      for (int c = 0; c < count; c += kLanes) {
        const Vec value = load(x + c);
        sum += value == 0 ? value : value * load(y + c);
      }
    });
    Real total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
    return total;
  }
};

AG_INLINE void for_each_row(const TangentProblem& p, Call& call, const auto& body) {
  const Extents size = p.out_extents();
  const int64_t rows = size.row_count();
  const double cost = 16.0 * static_cast<double>(rows) * static_cast<double>(size.columns + 64);
  for_each_in_batches(call, call.workers_for(rows, cost), rows, cost, [&](int, int64_t row) {
    const int64_t head = row / size.rows;
    body(Row{head / size.heads, head % size.heads, row % size.rows,
             static_cast<int32_t>(size.columns)});
  });
}

void finish(const TangentProblem& p, const Strided& sums, const Strided& lse, const Strided& result,
            Call& call) {
  for_each_row(p, call, [&](const Row& row) {
    Real of_sink = sink_weight(p, row.b, row.head, row.index);
    for (int d = 0; d < p.order && of_sink != 0; ++d) {
      of_sink *= sink_change(p.along[d], row.b, row.head, row.index);
    }
    const Real total = row.entry(lse) += of_sink;
    const int64_t offset = result.offset(row.b, row.head, row.index);
    row.for_each_stretch(sums, p.out, [&](Real* sum, const Real* out, int32_t first, int count) {
      mix_rows(sum, -total, out, 1, sum, count);
      store_rows({sum, 0}, {result, &offset, 1, count, first});
    });
  });
}

void find_deltas(const TangentProblem& p, const Gradients& g, const Strided& out_tangent,
                 Call& call) {
  for_each_row(p, call, [&](const Row& row) {
    const bool takes_lse = g.lse && row.entry(p.stats, 1) != 0;
    row.entry(p.deltas, 0) = row.dot(p.out, g.out) - (takes_lse ? row.entry(g.lse) : 0);
    row.entry(p.deltas, 1) = row.dot(out_tangent, g.out);
  });
}

void backward(const Problem& problem, const Gradients& gradients, Call& call) {
  attention_backward_tangent(static_cast<const TangentProblem&>(problem), gradients, call);
}

}  // namespace

template <>
TangentKernels kernels() {
  return {add_tangent_terms, finish, find_deltas, backward};
}

}  // namespace attention_grid::cpu::AG_TARGET
