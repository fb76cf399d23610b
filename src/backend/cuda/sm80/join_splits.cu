// Joins the results of blocks that took separate ranges of keys.
#include <bit>
#include <cfloat>

#include "backend/cuda/common/across_lanes.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/sm80/jobs.h"

namespace attention_grid::cuda::sm80 {
namespace {

/// `lanes` neighbouring lanes share the splits of one chunk of one row.
struct JoinSplits {
  Problem p;
  Scoring scoring;
  Partials partials;
  int32_t lanes;
  int64_t chunks;

  AG_DEVICE void operator()(int64_t thread) const {
    const int32_t lane = take_axis(thread, lanes);
    int64_t b = lesser(thread, chunks - 1);
    const int32_t column = take_axis(b, partials.value_dim / kChunk) * kChunk;
    const int32_t row = take_axis(b, p.plan.queries);
    const int32_t h = take_axis(b, p.heads);
    const int64_t first = partials.index(p, b, h, row);

    RowStats total{-FLT_MAX, 0};
    for (int32_t split = lane; split < partials.splits; split += lanes) {
      total.row_max = fmaxf(total.row_max, partials.stats[first + split].row_max);
    }
    total.row_max = max_across(lanes, total.row_max);
    float sums[kChunk] = {};
    for (int32_t split = lane; split < partials.splits; split += lanes) {
      const RowStats stats = partials.stats[first + split];
      const float weight = rebase(scoring, stats.row_max, total.row_max);
      const auto* from = reinterpret_cast<const Words*>(
          partials.out + (first + split) * partials.value_dim + column);
      const Words words[2] = {from[0], from[1]};
      total.sum = fmaf(stats.sum, weight, total.sum);
      AG_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        if (stats.sum != 0) sums[i] += __uint_as_float(words[i / 4].word[i % 4]) * weight;
      }
    }
    total.sum = sum_across(lanes, total.sum);
    AG_UNROLL
    for (float& sum : sums) sum = sum_across(lanes, sum);
    if (lane != 0 || thread >= chunks) return;

    const float factor = finish_row(p, scoring, b, h, row, total, column == 0);
    AG_UNROLL
    for (float& sum : sums) sum *= factor;
    store_chunk(p.out, p.out.offset(b, h, row, column), p.value_dim - column, sums);
  }
};

}  // namespace

void join_splits(const Problem& p, const ForwardJob& job, Call& call) {
  const auto lanes =
      static_cast<int32_t>(std::bit_floor(lesser(job.partials.splits / 2 * 1U, 32U)));
  const int64_t chunks = p.batch * p.heads * p.plan.queries * (job.partials.value_dim / kChunk);
  for_each(round_up<int64_t>(chunks * lanes, 32), call,
           JoinSplits{p, job.scoring, job.partials, lanes, chunks});
}

}  // namespace attention_grid::cuda::sm80
