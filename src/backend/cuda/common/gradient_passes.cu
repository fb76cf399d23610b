#include "backend/cuda/common/across_lanes.h"
#include "backend/cuda/common/elements.h"
#include "backend/cuda/common/gradient_passes.h"
#include "backend/cuda/ptx/atomic.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/team.h"

namespace attention_grid::cuda {
namespace {

struct Pass {
  Problem p;
  Gradients g;
  BackwardScratch scratch;
  Scoring scoring;
};

constexpr int kLanesPerSlot = 8;

struct FillTerms : Pass {
  AG_DEVICE void operator()(int64_t thread) const {
    const auto part = static_cast<int32_t>(thread % kLanesPerSlot);
    int64_t b = thread / kLanesPerSlot;
    const int32_t slot = take_axis(b, scratch.slots);
    const int32_t h = take_axis(b, p.heads);
    const bool exists = slot < p.plan.queries;
    QueryTerms terms;
    if (exists) {
      terms.row = p.plan.query_row(b, h, slot);
      if (const float sum = *p.stats.at<const float>(b, h, terms.row, 1); sum != 0) {
        terms.row_max = *p.stats.at<const float>(b, h, terms.row, 0);
        terms.log_sum = log2f(sum);
      }
      terms.delta = dot_of_chunks(p.out, p.out.offset(b, h, terms.row), g.out,
                                  g.out.offset(b, h, terms.row), p.value_dim, part, kLanesPerSlot);
    }
    terms.delta = sum_across(kLanesPerSlot, terms.delta);
    if (exists && g.lse) terms.delta -= *g.lse.at<const float>(b, h, terms.row);
    if (part == 0) scratch.terms_of(b, h)[slot] = terms;
  }
};

/// One block for each head.
struct SumSinks : Pass {
  AG_DEVICE void operator()(const BlockTeam& team, int64_t head) const {
    const auto h = static_cast<int32_t>(head);
    const float sink = sink_score(p, scoring, h);
    double sum = 0;
    const int64_t rows = g.sink_share == SinkShare::later ? 0 : p.batch * p.plan.queries;
    for (int64_t index = threadIdx.x; index < rows; index += team.size()) {
      int64_t b = index;
      const int32_t slot = take_axis(b, p.plan.queries);
      const QueryTerms terms = scratch.terms_of(b, h)[slot];
      if (terms.log_sum == kInfinity) continue;
      const float weight = sink_probability(terms, sink, scoring);
      float delta = terms.delta;
      if (sums_sinks_over_keys(p, g)) {
        delta = (1 - weight) * delta - (g.lse ? *g.lse.at<const float>(b, h, terms.row) : 0);
      }
      sum -= weight * delta;
    }
    sum = team_sum(team, sum);
    if (threadIdx.x == 0) *g.sinks.at<float>(0, h) = static_cast<float>(sum);
  }
};

/// One thread for each chunk of slots s and s + 8.
struct WriteQueryGradient : Pass {
  AG_DEVICE void operator()(int64_t b) const {
    const int32_t column = take_axis(b, ceil_div(p.head_dim, kChunk)) * kChunk;
    const int32_t pair = take_axis(b, ceil_div(p.plan.queries, 16) * 8);
    const int32_t h = take_axis(b, p.heads);
    const int32_t first = pair / 8 * 16 + pair % 8;
    float sums[2][kChunk] = {};
    AG_NO_UNROLL
    for (int32_t copy = 0; copy < scratch.copies; ++copy) {
      float rows[2][kChunk];
      ptx::read_fragment_rows(scratch.fragment(copy, b, h, first, column), pair % 8, rows);
      AG_UNROLL
      for (int i = 0; i < 2 * kChunk; ++i) {
        sums[i / kChunk][i % kChunk] += rows[i / kChunk][i % kChunk] * scoring.scale;
      }
    }
    AG_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (first + 8 * half >= p.plan.queries) break;
      const int32_t row = p.plan.query_row(b, h, first + 8 * half);
      store_chunk(g.q, g.q.offset(b, h, row, column), p.head_dim - column, sums[half]);
    }
  }
};

}  // namespace

BackwardScratch begin_backward(const Problem& problem, const Gradients& gradients,
                               int32_t padded_width, int32_t copies, Call& call) {
  BackwardScratch scratch;
  scratch.heads = problem.heads;
  scratch.slots = round_up(problem.plan.queries, BackwardScratch::kSlotPadding);
  scratch.width = padded_width;
  scratch.copies = copies;
  const int64_t slots = problem.batch * problem.heads * scratch.slots;
  scratch.copy_size = slots * padded_width;
  scratch.terms = call.allocate<QueryTerms>(slots);
  scratch.dq = allocate_zeros<float>(copies * scratch.copy_size, call);

  const Pass pass{problem, gradients, scratch, scoring_of(problem)};
  for_each(slots * kLanesPerSlot, call, FillTerms{pass});
  if (gradients.sinks) for_each_team(problem.heads, BlockTeam::kMostThreads, call, SumSinks{pass});
  return scratch;
}

void end_backward(const Problem& problem, const Gradients& gradients,
                  const BackwardScratch& scratch, Call& call) {
  const int64_t pairs = problem.batch * problem.heads * ceil_div(problem.plan.queries, 16) * 8;
  for_each(pairs * ceil_div(problem.head_dim, kChunk), call,
           WriteQueryGradient{{problem, gradients, scratch, scoring_of(problem)}});
}

}  // namespace attention_grid::cuda
