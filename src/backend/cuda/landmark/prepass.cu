// For each past block of several pieces, what the backward kernel cannot learn from one of them.
#include "backend/cuda/landmark/operands.h"
#include "backend/cuda/runtime.h"

namespace attention_grid::cuda::sm80::landmark {
namespace {

template <class K>
AG_DEVICE void prepass_block(const BackwardJob& job, int64_t b, int32_t h, int32_t first_query,
                             Span tokens) {
  auto& operands = ptx::shared_memory<Operands<K>>();
  BlockPrepass prepasses[2];
  for (Piece piece{tokens, tokens.begin}; piece.exists(); piece.first += kPieceTokens) {
    Scores scores = {};
    Scores gradients = {};
    for (int32_t slice = 0; slice < job.slices; ++slice) {
      operands.replace(job, b, h, first_query, piece, slice);
      operands.add_products(scores, gradients);
    }
    AG_UNROLL
    for (int r = 0; r < 2; ++r) {
      const PieceRow row(scores, r);
      row.to_scores(job.scoring, piece, tokens.end);
      const float keep = row.absorb_into(prepasses[r].stats, job.scoring);
      prepasses[r].dot = fmaf(prepasses[r].dot, keep, row.dot({gradients, r}));
    }
  }
  AG_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int32_t query = first_query + warp_row() + 8 * r + lane_row();
    if (lane_column() == 0 && query < job.p.plan.queries) {
      job.prepass(tokens.begin / kPieceRows, b, h, query) = prepasses[r];
    }
  }
}

/// A thread block for each tile of queries of each head.
template <class K>
__global__ void __launch_bounds__(kThreads, 2)
    prepass_kernel(const __grid_constant__ BackwardJob job) {
  const LandmarkProblem& p = job.p;
  int64_t b = blockIdx.x;
  const int32_t first_query = take_axis(b, ceil_div(p.plan.queries, kQueries)) * kQueries;
  const int32_t h = take_axis(b, p.heads);
  const int32_t span_end = p.span_end(b, lesser(first_query + kQueries, p.plan.queries) - 1);
  const BlockList list = p.blocks(b);
  for (int32_t block = list.block_of(lesser(job.round.begin * kPieceRows, list.keys));; ++block) {
    const Piece whole{list.tokens(block), 0};
    const int32_t range = whole.block.begin / kPieceRows;
    if (!whole.is_past(span_end) || range >= job.round.end) return;
    if (whole.is_part() && job.round.holds(range)) {
      prepass_block<K>(job, b, h, first_query, whole.block);
    }
  }
}

}  // namespace

void prepass_blocks(const BackwardJob& job, Call& call) {
  const int64_t blocks = job.p.batch * job.p.heads * ceil_div(job.p.plan.queries, kQueries);
  with_shape(job.p, [&]<class K>(K /*shape*/) {
    launch(prepass_kernel<K>, {blocks, kThreads, sizeof(Operands<K>)}, call, job);
  });
}

}  // namespace attention_grid::cuda::sm80::landmark
