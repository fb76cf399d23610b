// What the producer and the consumers of the backward kernel share. A block keeps 128 keys and
// values with their gradients, and streams tiles of queries and of dout.
#pragma once

#include "backend/cuda/common/gradient_passes.h"
#include "backend/cuda/sm90/schedule.h"
#include "backend/cuda/sm90/source.h"

namespace attention_grid::cuda::sm90::backward {

struct Arguments {
  Source q;
  Source k;
  Source v;
  Source dout;
  Plan plan;
  Scoring scoring;
  Schedule schedule;
  BackwardScratch scratch;
  Strided dk;  ///< One head for each head group; fp32 where several head groups share a KV head.
  Strided dv;
  int32_t* visits;  ///< In deterministic mode, the sums so far in each warp's piece of dq.
};

struct alignas(16) Notes {
  uint32_t large;  ///< One byte for each producer warp: whether any of its maxima is not 0.
  uint32_t masked;
  uint32_t tile;  ///< Counted through all heads.
  int32_t earlier_visits;
};

template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T entry[kCount];
};

/// What the consumers need to know of a tile of queries. Its arrays are in the order of
/// lane_order(), so that a lane reads its columns 16 bytes at a time.
template <int kQueries>
struct alignas(16) Step {
  float offsets[kQueries];    ///< P = 2^((score - row_max) * to_log2 + offset).
  float row_maxes[kQueries];  ///< 0 unless large.
  float deltas[kQueries];
  uint32_t visible[kBlockRows / 32][kQueries];  ///< Where `masked`.
  Notes notes;

  AG_DEVICE static int lane_order(int i) {
    return i / 16 * 16 + i % 8 / 2 * 4 + i / 8 % 2 * 2 + i % 2;
  }
};

/// Calls `body(index, entry)` for each index of a thread's scores with the entry of its column.
template <class T, int kQueries, class Body>
AG_DEVICE void for_columns(const T (&entries)[kQueries], const Body& body) {
  using Four = Vector<T, 4>;
  AG_UNROLL
  for (int first = 0; first < kQueries; first += 16) {
    const Four four = reinterpret_cast<const Four*>(entries + first)[ptx::lane() % 4];
    AG_UNROLL
    for (int i = 0; i < 8; ++i) body(first / 2 + i, four.entry[i / 4 * 2 + i % 2]);
  }
}

/// A warp's 16 rows by 64 columns of dq, as eight fragments.
struct alignas(128) Piece {
  Vector<float, 4> fragments[8][32];
};

template <int kHeadDim>
struct Shared {
  static constexpr int kQueries = kHeadDim == 64 ? 128 : 64;
  static constexpr int kStages = kHeadDim == 256 ? 1 : 2;

  /// dk and dv have registers for 128 columns. Wider heads take two items for each tile of keys,
  /// and each computes all of P and dS.
  static constexpr int kColumns = lesser(kHeadDim, 128);
  static constexpr int kSlices = kHeadDim / kColumns;

  /// Whether there is room to hand dq to TMA, which adds it while the consumers go on.
  static constexpr bool kStagesPieces = kHeadDim < 256;

  SharedTile<kBlockRows, kHeadDim> k;
  SharedTile<kBlockRows, kHeadDim> v;
  SharedTile<kQueries, kHeadDim> q[kStages];
  SharedTile<kQueries, kHeadDim> dout[kStages];
  SharedTile<kBlockRows, kQueries> ds[2];
};

/// Follows the tiles and the staged pieces. As a member it would be padded to their alignment, for
/// which the widest head has no room.
template <int kHeadDim>
struct Board {
  using S = Shared<kHeadDim>;
  Step<S::kQueries> steps[S::kStages];
  Job jobs[2];
  Agenda agenda;
  Ring<1> key_ring;
  Ring<S::kStages> q_ring;
  Ring<S::kStages> dout_ring;
  ptx::Barrier ds_full[2];
};

template <int kHeadDim>
AG_DEVICE Board<kHeadDim>& board_of(Shared<kHeadDim>& shared) {
  return *reinterpret_cast<Board<kHeadDim>*>(
      reinterpret_cast<Piece*>(&shared + 1) +
      (Shared<kHeadDim>::kStagesPieces ? kConsumerWarps : 0));
}

}  // namespace attention_grid::cuda::sm90::backward
