// The backward kernel and its launch.
#include "backend/cuda/backend.h"
#include "backend/cuda/common/pack.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/sm90/backward_consumer.h"
#include "backend/cuda/sm90/backward_producer.h"
#include "backend/cuda/sm90/instances.h"

namespace attention_grid::cuda::sm90 {
namespace {

using namespace backward;

constexpr int kProducerRegisters = 56;  // With 40 it would spill.

template <DType kType, int kHeadDim>
__global__ void __launch_bounds__(kThreads, 1) differentiate(const __grid_constant__ Arguments a) {
  auto& shared = ptx::shared_memory<Shared<kHeadDim>>();
  if (threadIdx.x == 0) {
    Board<kHeadDim>& board = board_of(shared);
    board.key_ring.init();
    board.q_ring.init();
    board.dout_ring.init();
    for (ptx::Barrier& barrier : board.ds_full) barrier.init(kConsumerWarps);
  }
  ptx::fence_async_shared();
  __syncthreads();
  if (const int warp = warp_index(); warp < kProducerWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    produce(a, shared);
  } else {
    ptx::grow_registers<kConsumerRegisters<kProducerRegisters>>();
    Consumer<kType, kHeadDim>(a, shared, warp - kProducerWarps).run();
  }
}

/// How many heads of a group one item covers. Their sum then needs no memory, but there must be
/// enough items to fill the GPU, and enough heads that a tile of global keys is not the longest
/// wait.
int32_t head_group_of(const Problem& p, int multiprocessors) {
  if (!p.plan.shared_by_heads()) return 1;
  const int64_t least_head_groups = greater(
      ceil_div(2 * multiprocessors - multiprocessors / 8, ceil_div(p.plan.keys, kBlockRows)),
      p.plan.has_fixed_spans ? multiprocessors / 8 : 1);
  int32_t head_group = p.group();
  while (head_group > 1 &&
         (p.group() % head_group != 0 || p.batch * p.heads / head_group < least_head_groups))
    --head_group;
  return head_group;
}

}  // namespace

void attention_backward(const Problem& p, const Gradients& g, Call& call) {
  with_instance(p, [&]<DType kType, int kHeadDim>() {
    using S = Shared<kHeadDim>;
    const Extents dk{p.batch, p.kv_heads, p.plan.keys, p.head_dim};
    const Extents dv{p.batch, p.kv_heads, p.plan.keys, p.value_dim};
    const int32_t head_group = head_group_of(p, limits_of(call.device()).multiprocessors);
    const int32_t parts = p.group() / head_group;
    const auto sums = [&](const Strided& gradient, Extents extents) {
      extents.heads *= parts;
      return parts == 1 ? gradient : allocate_rows(extents, DType::f32, call);
    };
    const BackwardScratch scratch = begin_backward(p, g, kHeadDim, 1, call);
    // q and dout take two bytes for each column, and the sums of dq four.
    const int64_t unit_bytes = int64_t{8} * p.plan.queries * S::kColumns;
    const Arguments a{
        make_source(p.q, {p.batch, p.heads, p.plan.queries, p.head_dim}, S::kQueries, call),
        make_source(p.kv.k, dk, kBlockRows, call),
        make_source(p.kv.v, dv, kBlockRows, call),
        make_source(g.out, {p.batch, p.heads, p.plan.queries, p.value_dim}, S::kQueries, call),
        p.plan,
        scoring_of(p),
        make_schedule(p, {S::kQueries, kBlockRows, true, head_group, S::kSlices}, unit_bytes,
                      call.deterministic(), call),
        scratch,
        sums(g.k, dk),
        sums(g.v, dv),
        call.deterministic() ? allocate_zeros<int32_t>(scratch.copy_size / (16 * kPanel), call)
                             : nullptr};
    constexpr int kBytes = sizeof(S) + (S::kStagesPieces ? kConsumerWarps * sizeof(Piece) : 0) +
                           sizeof(Board<kHeadDim>);
    static_assert(kBytes <= 227 * 1024);
    launch(differentiate<kType, kHeadDim>, {a.schedule.blocks, kThreads, kBytes}, call, a);
    end_backward(p, g, scratch, call);
    if (parts > 1) {
      sum_heads(a.dk, parts, g.k, dk, call);
      sum_heads(a.dv, parts, g.v, dv, call);
    }
  });
}

}  // namespace attention_grid::cuda::sm90
