// What the two kernels of the backward pass share: their job, and S = Q K' and dP = dO V'.
#pragma once

#include "backend/cuda/landmark/piece.h"

namespace attention_grid::cuda::sm80::landmark {

/// One query's softmax over a whole block of several pieces.
struct alignas(16) BlockPrepass {
  RowStats stats{-kInfinity, 0};
  float dot = 0;  ///< The exponentials times dP, summed.
};

/// The slots are cut into *ranges* of kPieceRows. At most one block of several pieces begins in
/// each, so its range numbers its prepasses. A *round* covers as many ranges as there is room for
/// prepasses of; the first also takes every block that needs none.
struct BackwardJob {
  LandmarkProblem p;
  Gradients g;
  Scoring scoring;
  BackwardScratch scratch;
  int32_t slices = 1;
  Span round;
  BlockPrepass* prepasses = nullptr;  ///< [ranges of a round, B, H, Nq].
  Schedule schedule;                  ///< Units are [B, Hkv, slices].

  AG_DEVICE BlockPrepass& prepass(int32_t range, int64_t b, int32_t h, int32_t query) const {
    return prepasses[(((range - round.begin) * p.batch + b) * p.heads + h) * p.plan.queries +
                     query];
  }
};

inline constexpr int kQueries = kThreads / 32 * 16;

/// A warp's 16 queries by a piece.
using Scores = Sums<1, kPieceRows / 8>;

AG_DEVICE int warp_row() { return static_cast<int>(threadIdx.x / 32) * 16; }

template <class K>
struct Operands {
  using T = typename K::T;

  SharedTile<K::kType, kPieceRows, K::kHeadDim> k;
  SharedTile<K::kType, kPieceRows, K::kHeadDim> v;
  SharedTile<K::kType, kQueries, K::kHeadDim> q;
  SharedTile<K::kType, kQueries, K::kHeadDim> dout;

  AG_DEVICE void load_keys(const Problem& p, int64_t b, int32_t kv_head, const Piece& piece,
                           int32_t column) {
    piece.load(k, key_slots<const T>(p, p.kv.k, b, kv_head, p.head_dim).from_column(column), true);
    piece.load(v, key_slots<const T>(p, p.kv.v, b, kv_head, p.value_dim).from_column(column),
               false);
  }

  AG_DEVICE void load_queries(const BackwardJob& job, int64_t b, int32_t h, int32_t first,
                              int32_t column) {
    const Problem& p = job.p;
    const SlotRows<const T> queries(p.q, b, h, nullptr, p.plan.queries, p.head_dim);
    const SlotRows<const T> upstream(job.g.out, b, h, nullptr, p.plan.queries, p.value_dim);
    q.template load_slots<kThreads>(queries.from_column(column), first);
    dout.template load_slots<kThreads>(upstream.from_column(column), first);
  }

  /// Loads one slice of everything, once the last has been used.
  AG_DEVICE void replace(const BackwardJob& job, int64_t b, int32_t h, int32_t first_query,
                         const Piece& piece, int32_t slice) {
    __syncthreads();
    load_keys(job.p, b, h / job.p.group(), piece, slice * K::kHeadDim);
    load_queries(job, b, h, first_query, slice * K::kHeadDim);
    finish_copies();
  }

  AG_DEVICE void add_products(Scores& scores, Scores& gradients) {
    multiply<K::kHeadDim>(scores, left_factor<Depth::along>(q, warp_row()),
                          right_factor<Depth::along>(k, 0));
    multiply<K::kHeadDim>(gradients, left_factor<Depth::along>(dout, warp_row()),
                          right_factor<Depth::along>(v, 0));
  }
};

/// Fills the prepasses of the job's round.
void prepass_blocks(const BackwardJob& job, Call& call);

}  // namespace attention_grid::cuda::sm80::landmark
