#include "backend/cpu/aft/slabs.h"

namespace attention_grid::cpu::AG_TARGET::aft {
namespace {

/// Calls `body(b, head, row)` for each row of `copies` tensors, taken as one along the batch.
void for_rows(Extents extents, int64_t copies, double cost, Call& call, const auto& body) {
  const int64_t rows = copies * extents.batch * extents.heads * extents.rows;
  const int64_t run = ceil_div<int64_t>(4096, extents.columns);
  const int64_t tasks = ceil_div(rows, run);
  const int workers = call.workers_for(tasks, cost * static_cast<double>(rows * extents.columns));
  call.for_each(workers, tasks, [&](int /*worker*/, int64_t task) {
    for (int64_t i = task * run; i < lesser(rows, (task + 1) * run); ++i) {
      const int64_t matrix = i / extents.rows;
      body(matrix / extents.heads, matrix % extents.heads, i % extents.rows);
    }
  });
}

}  // namespace

Slabs::Slabs(const Tiling& tiling, const Strided& gradient, Call& call)
    : tiling_(tiling), gradient_(gradient), first_(gradient) {
  if (!gradient) return;
  const Extents& extents = tiling.p.weight_extents;
  // Unless the queries share their weights, each chunk has weights of its own.
  const bool shared = tiling.p.form == AftForm::kernel || extents.rows == 1;
  // Likewise each group, when the groups are sequences with weights of their own.
  tasks_per_copy_ = extents.batch > 1 ? tiling.groups : 1;
  count_ = (shared ? tiling.tasks() : tiling.groups) / tasks_per_copy_;
  if (count_ > 1) {
    first_.column = 1;
    first_.row = extents.rows == 1 ? 0 : extents.columns;
    first_.head = extents.rows * extents.columns;
    first_.batch = extents.heads * first_.head;
    size_ = extents.batch * first_.batch;
    first_.data = call.allocate<Real>(count_ * size_);
  }
  for_rows(extents, count_, 8, call, [&](int64_t b, int64_t head, int64_t row) {
    Real* to = first_.at<Real>(b, head, row);
    if (first_.column == 1) {
      __builtin_memset(to, 0, extents.columns * sizeof(Real));
    } else {
      for (int64_t i = 0; i < extents.columns; ++i) to[i * first_.column] = 0;
    }
  });
}

Strided Slabs::of(int64_t task) const {
  Strided slab = first_;
  if (count_ > 1) slab.data = first_.at<Real>(0, 0) + task / tasks_per_copy_ % count_ * size_;
  if (tiling_.p.weight_extents.batch == 1) slab.batch = 0;
  return slab;
}

void Slabs::reduce(Call& call) const {
  if (count_ == 1) return;
  const Extents& extents = tiling_.p.weight_extents;
  for_rows(extents, 1, 16.0 * count_, call, [&](int64_t b, int64_t head, int64_t row) {
    // Pairwise, since a long sequence has thousands of copies.
    Real* const total = first_.at<Real>(b, head, row);
    const int64_t columns = extents.columns;
    for (int64_t gap = 1; gap < count_; gap *= 2) {
      for (int64_t copy = 0; copy + gap < count_; copy += 2 * gap) {
        Real* to = total + copy * size_;
        const Real* from = to + gap * size_;
        int64_t i = 0;
        for (; i + kLanes <= columns; i += kLanes) store(to + i, load(to + i) + load(from + i));
        for (; i < columns; ++i) to[i] += from[i];
      }
    }
    Real* to = gradient_.at<Real>(b, head, row);
    for (int64_t i = 0; i < columns; ++i) to[i * gradient_.column] = total[i];
  });
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
