#include "backend/cuda/common/tiles.h"
#include "backend/cuda/runtime.h"

namespace attention_grid::cuda {
namespace {

struct ResetReaders {
  Span* readers;

  AG_DEVICE void operator()(int64_t index) const { readers[index] = {kMaxLength, 0}; }
};

/// One warp for each query cell.
struct IndexCell {
  Plan plan;
  KeyIndex index;
  int32_t heads;

  AG_DEVICE void operator()(int64_t thread) const {
    int64_t b = thread / 32;
    const int32_t cell = take_axis(b, ceil_div(plan.queries, kCell));
    const int32_t h = take_axis(b, heads);
    const Reach reach =
        reach_of(plan, b, h, {cell * kCell, lesser((cell + 1) * kCell, plan.queries)});
    if (ptx::lane() == 0) index.reaches.at(b, h)[cell] = reach;
    add_reader(index.readers.at(b, h), cell, tiles_of(reach.any.near, kCell));
    add_reader(index.readers.at(b, h), cell, tiles_of(reach.any.fixed, kCell));
  }

  AG_DEVICE static void add_reader(Span* readers, int32_t cell, Span columns) {
    for (int32_t column = columns.begin + ptx::lane(); column < columns.end; column += 32) {
      atomicMin(&readers[column].begin, cell);
      atomicMax(&readers[column].end, cell + 1);
    }
  }
};

}  // namespace

KeyIndex index_keys(const Problem& problem, Call& call) {
  const Plan& plan = problem.plan;
  if (!plan.spans) return {};
  const int64_t batch = plan.spans.batch != 0 ? problem.batch : 1;
  const int32_t heads = plan.spans.head != 0 ? problem.heads : 1;
  const auto table = [&]<class T>(Table<T>& result, int64_t size) {
    result = {call.allocate<T>(batch * heads * size), batch > 1 ? heads * size : 0,
              heads > 1 ? size : 0};
    return batch * heads * size;
  };
  KeyIndex index;
  const int64_t query_cells = table(index.reaches, ceil_div(plan.queries, kCell));
  const int64_t key_cells = table(index.readers, ceil_div(plan.keys, kCell));
  for_each(key_cells, call, ResetReaders{index.readers.data});
  for_each(query_cells * 32, call, IndexCell{plan, index, heads});
  return index;
}

}  // namespace attention_grid::cuda
