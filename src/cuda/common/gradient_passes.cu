#include "cuda/common/elements.h"
#include "cuda/common/gradient_passes.h"
#include "cuda/ptx/atomic.h"
#include "cuda/runtime.h"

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
        terms.top = *p.stats.at<const float>(b, h, terms.row, 0);
        terms.log_sum = log2f(sum);
      }
      AG_NO_UNROLL
      for (int32_t c = part * kChunk; c < p.value_width; c += kLanesPerSlot * kChunk) {
        float out[kChunk];
        float dout[kChunk];
        load_chunk(p.out, p.out.offset(b, h, terms.row, c), p.value_width - c, out);
        load_chunk(g.out, g.out.offset(b, h, terms.row, c), p.value_width - c, dout);
        AG_UNROLL
        for (int i = 0; i < kChunk; ++i) terms.delta = fmaf(out[i], dout[i], terms.delta);
      }
    }
    for (int distance = 1; distance < kLanesPerSlot; distance *= 2) {
      terms.delta += ptx::exchange(terms.delta, distance);
    }
    if (exists && g.lse) terms.delta -= *g.lse.at<const float>(b, h, terms.row);
    if (part == 0) scratch.terms_of(b, h)[slot] = terms;
  }
};

constexpr int kSinkThreads = 512;

/// One block for each head. A sink's value is 0, so its gradient is the sum of -P * delta.
__global__ void __launch_bounds__(kSinkThreads) sum_sinks(const __grid_constant__ Pass pass) {
  const Problem& p = pass.p;
  const auto h = static_cast<int32_t>(blockIdx.x);
  const float sink = sink_score(p, pass.scoring, h);
  double sum = 0;
  for (int64_t index = threadIdx.x; index < p.batch * p.plan.queries; index += kSinkThreads) {
    int64_t b = index;
    const int32_t slot = take_axis(b, p.plan.queries);
    const QueryTerms terms = pass.scratch.terms_of(b, h)[slot];
    if (terms.log_sum == kInfinity) continue;
    sum -= ptx::exp2((sink - terms.top) * pass.scoring.to_log2 - terms.log_sum) * terms.delta;
  }
  double* sums = ptx::shared_memory<double[kSinkThreads]>();
  sums[threadIdx.x] = sum;
  for (unsigned half = kSinkThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) *pass.g.sinks.at<float>(0, h) = static_cast<float>(sums[0]);
}

/// One thread for each chunk of slots s and s + 8.
struct WriteQueryGradient : Pass {
  AG_DEVICE void operator()(int64_t b) const {
    const int32_t column = take_axis(b, ceil_div(p.width, kChunk)) * kChunk;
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
      store_chunk(g.q, g.q.offset(b, h, row, column), p.width - column, sums[half]);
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
  if (gradients.sinks) {
    launch(sum_sinks, {problem.heads, kSinkThreads, kSinkThreads * sizeof(double)}, call, pass);
  }
  return scratch;
}

void end_backward(const Problem& problem, const Gradients& gradients,
                  const BackwardScratch& scratch, Call& call) {
  const int64_t pairs = problem.batch * problem.heads * ceil_div(problem.plan.queries, 16) * 8;
  for_each(pairs * ceil_div(problem.width, kChunk), call,
           WriteQueryGradient{{problem, gradients, scratch, scoring_of(problem)}});
}

}  // namespace attention_grid::cuda
