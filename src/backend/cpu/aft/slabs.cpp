#include "backend/cpu/aft/slabs.h"

namespace attention_grid::cpu::AG_TARGET::aft {
namespace {

constexpr int64_t kTaskCost = 1 << 15;

/// Calls `body(b, head, row)` for each row of `copies` tensors, taken as one along the batch.
void for_rows(Extents extents, int64_t copies, int64_t cost, Call& call, const auto& body) {
  const int64_t rows = copies * extents.batch * extents.heads * extents.rows;
  const int64_t run = ceil_div<int64_t>(kTaskCost, cost * extents.columns);
  const int64_t tasks = ceil_div(rows, run);
  const int workers = call.workers_for(tasks, static_cast<double>(cost * rows * extents.columns));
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
  const bool is_kernel = tiling.p.form == AftForm::kernel;
  // Unless the queries share their weights, each chunk has weights of its own. So has each group,
  // when the groups are sequences with weights of their own.
  by_chunk_ = is_kernel || extents.rows == 1 ? tiling.chunks : 1;
  by_group_ = is_kernel ? tiling.batch_groups : (extents.batch > 1 ? 1 : tiling.groups);
  count_ = by_chunk_ * by_group_;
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
  const int64_t copy = task / tiling_.groups % by_chunk_ * by_group_ + task % by_group_;
  if (count_ > 1) slab.data = first_.at<Real>(0, 0) + copy * size_;
  if (tiling_.p.weight_extents.batch == 1) slab.batch = 0;
  return slab;
}

void Slabs::reduce(Call& call) const {
  if (count_ == 1) return;
  const Extents& extents = tiling_.p.weight_extents;
  for_rows(extents, 1, 16 * count_, call, [&](int64_t b, int64_t head, int64_t row) {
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
