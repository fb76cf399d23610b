// Lays out the forward pass.
#include "backend/cuda/backend.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/sm80/operands.h"

namespace attention_grid::cuda::sm80 {
namespace {

int32_t foldable_heads(const Problem& p) {
  return p.plan.shared_by_heads() && p.plan.queries < 2 * kCell ? p.group() : 1;
}

/// The most keys that one tile of queries can see.
int64_t reachable_keys(const Plan& plan) {
  if (plan.spans) return plan.keys;
  return clamped<int64_t>(int64_t{plan.left} + plan.right + kCell, 0, plan.keys);
}

/// Splits the keys until the blocks fill the GPU once. Decoding blocks that fill it already are
/// split further, so that the last round of them is short.
int32_t choose_splits(const Problem& p, int64_t blocks, int64_t resident) {
  constexpr int64_t kLeastKeys = 2 * kCell;
  constexpr int64_t kRounds = 4;
  int64_t splits = resident / blocks;
  if (splits == 0 && is_decoding(p)) splits = kRounds * resident / blocks;
  return static_cast<int32_t>(
      greater<int64_t>(lesser(splits, reachable_keys(p.plan) / kLeastKeys), 1));
}

}  // namespace

bool is_decoding(const Problem& problem) {
  return int64_t{problem.plan.queries} * foldable_heads(problem) <= kCell ||
         problem.plan.queries <= 16;
}

void attention(const Problem& problem, Call& call) {
  const DType dtype = kernel_dtype(problem);
  const int multiprocessors = limits_of(call.device()).multiprocessors;
  Variant variant = fastest_variant(problem, dtype);
  const int64_t large_tiles =
      problem.batch * problem.heads * ceil_div(problem.plan.queries, forward_rows(variant));
  const bool worth_splitting =
      2 * large_tiles <= multiprocessors && reachable_keys(problem.plan) >= 8 * kCell;
  variant.general = variant.general || is_decoding(problem) || worth_splitting;

  ForwardJob job;
  job.p = with_aligned_inputs(problem, dtype, call);
  job.scoring = scoring_of(problem);
  job.fold = variant.general ? foldable_heads(problem) : 1;
  job.slices = greater(ceil_div(problem.value_dim, variant.head_dim), 1);
  job.prefetches = is_decoding(problem) && !problem.plan.cells;
  const int32_t tiles = ceil_div(problem.plan.queries * job.fold, forward_rows(variant));
  const int64_t units = problem.batch * (problem.heads / job.fold) * job.slices;
  if (variant.general) {
    const int resident = variant.head_dim * size_of(dtype) > 256 ? 2 : 3;
    job.partials.splits = choose_splits(problem, units * tiles, resident * multiprocessors);
  }
  const int64_t bytes_per_head = int64_t{problem.plan.keys} * 2 * variant.head_dim * size_of(dtype);
  job.schedule = {units * job.partials.splits, tiles, bytes_per_head * job.fold / problem.group()};

  const Extents extents = query_extents(problem, problem.value_dim);
  if (job.partials.splits > 1) {
    const int64_t rows = problem.batch * problem.heads * problem.plan.queries * job.partials.splits;
    job.partials.value_dim = round_up(greater(problem.value_dim, 1), kChunk);
    job.partials.out = call.allocate<float>(rows * (job.partials.value_dim + 2));
    job.partials.stats =
        reinterpret_cast<RowStats*>(job.partials.out + rows * job.partials.value_dim);
  } else if (!is_writable(problem.out, problem.value_dim, dtype)) {
    job.p.out = allocate_rows(extents, dtype, call);
  }

  with_dtype(dtype, [&](auto type) { launch_forward<type()>(variant, job, call); });
  if (job.partials.splits > 1) join_splits(problem, job, call);
  if (job.p.out.data != problem.out.data) sum_heads(job.p.out, 1, problem.out, extents, call);
}

}  // namespace attention_grid::cuda::sm80
