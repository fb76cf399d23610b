// Lays out the backward pass.
#include "backend/cuda/backend.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/sm80/operands.h"

namespace attention_grid::cuda::sm80 {
namespace {

struct Choice {
  DType dtype;
  Variant variant;
};

/// Cards with 99 KB of shared memory for a block lack the room for the larger tiles.
Choice choose_kernel(const Problem& p, const Gradients& g, int shared_bytes) {
  const DType dtype = kernel_dtype(p);
  Variant fastest = fastest_variant(p, dtype);
  fastest.general = fastest.general || sums_sinks_over_keys(p, g);
  for (const Variant variant : {fastest, Variant{fastest.head_dim, true}}) {
    const int bytes = with_dtype(dtype, [&](auto type) { return backward_bytes<type()>(variant); });
    if (bytes <= shared_bytes) return {dtype, variant};
  }
  return {DType::f32, {64, true}};
}

/// As many heads of a group as leave enough blocks. They must have their keys in the same order.
int32_t choose_fold(const Problem& p, int64_t blocks_per_head, int64_t enough) {
  if ((p.plan.key_rows.head | p.plan.key_counts.head) != 0) return 1;
  int32_t fold = p.group();
  while (fold > 1 && (p.group() % fold != 0 || p.heads / fold * blocks_per_head < enough)) --fold;
  return fold;
}

/// A deterministic call gives each key tile of a launch its own sums of dq, and launches one batch
/// of tiles after another. Returns the number that leaves the fewest multiprocessors idle.
int32_t choose_copies(int64_t units, int32_t tiles, int multiprocessors) {
  const int64_t most = lesser<int64_t>(clamped<int64_t>(multiprocessors / units, 3, 16), tiles);
  const auto rounds = [&](int64_t copies) {
    return ceil_div<int64_t>(units * copies, multiprocessors);
  };
  int32_t best = 1;
  for (int32_t copies = 2; copies <= most; ++copies) {
    if (10 * rounds(copies) * best < 9 * rounds(best) * copies) best = copies;
  }
  return best;
}

}  // namespace

void attention_backward(const Problem& problem, const Gradients& gradients, Call& call) {
  const DeviceLimits limits = limits_of(call.device());
  const Choice choice = choose_kernel(problem, gradients, limits.shared_bytes);
  const int32_t width = choice.variant.head_dim;
  const int32_t tiles = ceil_div(problem.plan.keys, backward_keys(choice.variant));

  BackwardJob job;
  job.p = with_aligned_inputs(problem, choice.dtype, call);
  job.g = gradients;
  job.g.out = with_aligned_rows(gradients.out, query_extents(problem, problem.value_dim),
                                choice.dtype, call);
  job.scoring = scoring_of(problem);
  job.index = index_keys(problem, call);
  job.biases = begin_bias_gradients(problem, gradients, call);
  job.slices = greater(ceil_div(widest(problem), width), 1);
  job.fold = choose_fold(problem, problem.batch * job.slices * (call.deterministic() ? 1 : tiles),
                         limits.multiprocessors * (call.deterministic() ? 1 : 3));
  const int32_t heads = problem.heads / job.fold;
  const int64_t units = problem.batch * heads * job.slices;
  const int32_t copies =
      call.deterministic() ? choose_copies(units, tiles, limits.multiprocessors) : 1;
  job.scratch = begin_backward(problem, job.g, job.slices * width, copies, call);

  const bool rounds = heads == problem.kv_heads && gradients.k.dtype != DType::f32;
  const DType dtype = rounds ? choice.dtype : DType::f32;
  const bool in_place = heads == problem.kv_heads &&
                        is_writable(gradients.k, problem.head_dim, dtype) &&
                        is_writable(gradients.v, problem.value_dim, dtype);
  if (!in_place) {
    job.g.k =
        allocate_rows({problem.batch, heads, problem.plan.keys, problem.head_dim}, dtype, call);
    job.g.v =
        allocate_rows({problem.batch, heads, problem.plan.keys, problem.value_dim}, dtype, call);
  }

  const auto launch_tiles = [&](int32_t per_launch) {
    // q and dout, and the sums of dq.
    const int64_t bytes_per_head =
        int64_t{problem.plan.queries} * width * (2 * size_of(choice.dtype) + 4);
    for (job.first_tile = 0; job.first_tile < tiles; job.first_tile += per_launch) {
      job.schedule = {units, lesser(per_launch, tiles - job.first_tile), bytes_per_head};
      with_dtype(choice.dtype,
                 [&](auto type) { launch_backward<type()>(choice.variant, job, call); });
    }
  };
  launch_tiles(call.deterministic() ? copies : tiles);
  if (job.biases.summing == Summing::measure) {
    job.biases.summing = Summing::integers;
    launch_tiles(tiles);
    end_bias_gradients(problem, gradients, job.biases, call);
  }

  end_backward(problem, gradients, job.scratch, call);
  if (!in_place) {
    const int32_t terms = heads / problem.kv_heads;
    sum_heads(job.g.k, terms, gradients.k, key_extents(problem, problem.head_dim), call);
    sum_heads(job.g.v, terms, gradients.v, key_extents(problem, problem.value_dim), call);
  }
}

}  // namespace attention_grid::cuda::sm80
