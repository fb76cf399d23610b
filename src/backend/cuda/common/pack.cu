#include "backend/cuda/common/elements.h"
#include "backend/cuda/common/pack.h"
#include "backend/cuda/runtime.h"
#include "core/scratch.h"

namespace attention_grid::cuda {
namespace {

/// One thread for each chunk of `to`.
struct SumChunk {
  Strided from;
  Strided to;
  Extents extents;
  int32_t terms;
  int64_t stored_width;

  AG_DEVICE void operator()(int64_t b) const {
    const int32_t column = take_axis(b, ceil_div<int64_t>(extents.columns, kChunk)) * kChunk;
    const int32_t row = take_axis(b, extents.rows);
    const int32_t h = take_axis(b, extents.heads);
    float sums[kChunk] = {};
    AG_NO_UNROLL
    for (int32_t term = 0; term < terms; ++term) {
      float values[kChunk];
      load_chunk(from, from.offset(b, h * terms + term, row, column), extents.columns - column,
                 values);
      AG_UNROLL
      for (int i = 0; i < kChunk; ++i) sums[i] += values[i];
    }
    store_chunk(to, to.offset(b, h, row, column), stored_width - column, sums);
  }
};

void run(const SumChunk& sum, Call& call) {
  const Extents& e = sum.extents;
  for_each(e.batch * e.heads * e.rows * ceil_div<int64_t>(e.columns, kChunk), call, sum);
}

}  // namespace

Strided allocate_rows(Extents extents, DType dtype, Call& call) {
  extents.columns = round_up<int64_t>(extents.columns, kChunk);
  return allocate_tensor(dtype, extents, call);
}

Strided with_aligned_rows(const Strided& x, Extents extents, DType dtype, Call& call) {
  if (x.dtype == dtype && has_aligned_rows(x, extents.columns)) return x;
  if (x.batch == 0) extents.batch = 1;
  if (x.head == 0) extents.heads = 1;
  const Strided copy = allocate_rows(extents, dtype, call);
  run({x, copy, extents, 1, round_up<int64_t>(extents.columns, kChunk)}, call);
  return copy;
}

void sum_heads(const Strided& from, int32_t terms, const Strided& to, Extents extents, Call& call) {
  run({from, to, extents, from ? terms : 0, extents.columns}, call);
}

}  // namespace attention_grid::cuda
