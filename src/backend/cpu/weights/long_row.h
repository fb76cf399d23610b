// Steps that go through an output row by row, be that attention's or the dense probabilities.
#pragma once

#include "backend/cpu/attention/entry.h"
#include "backend/cpu/tile/rows.h"

namespace attention_grid::cpu::AG_TARGET {

/// A row of the weights has any length, so rows are read in stretches.
inline constexpr int kStretch = 512;

struct LongRow {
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
  AG_INLINE Real dot(const Strided& values, const Strided& gradient) const {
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

AG_INLINE void for_each_long_row(Extents size, Call& call, const auto& body) {
  const int64_t rows = size.row_count();
  const double cost = 16.0 * static_cast<double>(rows) * static_cast<double>(size.columns + 64);
  for_each_in_batches(call, call.workers_for(rows, cost), rows, cost, [&](int, int64_t row) {
    const int64_t head = row / size.rows;
    body(LongRow{head / size.heads, head % size.heads, row % size.rows,
                 static_cast<int32_t>(size.columns)});
  });
}

}  // namespace attention_grid::cpu::AG_TARGET
