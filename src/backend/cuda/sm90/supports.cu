// What the Hopper kernels take.
#include "backend/cuda/backend.h"
#include "backend/cuda/common/elements.h"
#include "backend/cuda/common/gradient_passes.h"
#include "backend/cuda/sm90/instances.h"

namespace attention_grid::cuda::sm90 {
namespace {

/// The prepass writes two bits for each pair of tiles, which up to here stay smaller than q.
constexpr int32_t kLongestPrepass = 1 << 20;

/// Keeps sums of positions and band limits, and the number of items, within 32 bits.
constexpr int32_t kLongestBand = 1 << 28;
constexpr int64_t kMostTiles = 1 << 26;

/// TMA takes strides of 40 bits, in bytes, with no sign.
bool can_read(const Strided& x) { return (x.batch | x.head | x.row) >> 39 == 0; }

bool can_compute(const Problem& p) {
  const Plan& plan = p.plan;
  const int32_t length = greater(plan.queries, plan.keys);
  return (p.q.dtype == DType::bf16 || p.q.dtype == DType::f16) && p.kv.is_stored_as(p.q.dtype) &&
         scoring_of(p).bare && p.dropout == 0 && plan.keys > 0 && plan.span_words == 0 &&
         lesser(p.head_dim, p.value_dim) > 0 &&
         greater(p.head_dim, p.value_dim) <= kLargestHeadDim &&
         (p.head_dim | p.value_dim) % kChunk == 0 &&
         length <= (plan.spans || plan.cells ? kLongestPrepass : kLongestBand) &&
         p.batch * p.heads <= kMostTiles / ceil_div(length, 128) && can_read(p.q) &&
         can_read(p.kv.k) && can_read(p.kv.v);
}

}  // namespace

bool supports(const Problem& p) {
  return can_compute(p) && p.out.dtype == p.q.dtype && has_aligned_rows(p.out, p.value_dim);
}

bool supports(const Problem& p, const Gradients& g) {
  return can_compute(p) && !sums_sinks_over_keys(p, g) && can_read(g.out) && g.q && g.k && g.v &&
         has_aligned_rows(g.k, p.head_dim) && has_aligned_rows(g.v, p.value_dim);
}

}  // namespace attention_grid::cuda::sm90
