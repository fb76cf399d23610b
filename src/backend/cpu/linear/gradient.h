// The backward pass of one chunk.
#pragma once

#include "backend/cpu/linear/chunk.h"

namespace attention_grid::cpu::AG_TARGET::linear {

/// It reverses each step of chunk.h, the running products included. The gradient of a decay is thus
/// a sum of the terms that pass through it, and no difference of larger ones: it is 0 at -inf.
class ChunkGradient {
 public:
  ChunkGradient(Arena& arena, Chunk& chunk, int columns);

  /// For a chunk that has been weighed, with the state before it and the values that `solve` left.
  /// It takes `d_state` from after the chunk to before it, and writes the gradient of v.
  void run(Tile state, Tile values, const LinearTensors& gradients);

  /// Only takes `d_state` back, with the same result.
  void pass_over(const LinearTensors& gradients);

  Tile d_state;
  Tile d_inputs;  ///< Of q, then of k.
  Tile d_decay;   ///< For each channel, or their sum in column 0.
  Real d_betas[kChunk];

 private:
  void find_reads(Tile values, const Strided& d_out);
  void add_reads();
  template <bool kDelta>
  void substitute_back(Tile values);
  void through_state(Tile state, Tile written);
  template <bool kDelta>
  void through_decay();
  void through_norms();

  Chunk& chunk_;
  Tile d_reads_;  ///< Of the products of `weighted` with the state.
  Tile d_reads_t_;
  Tile written_t_;
  Tile d_pairs_;
  Tile product_;  ///< One with a token to a column.
  Tile d_last_keys_;
  Real* d_last_factors_;
};

}  // namespace attention_grid::cpu::AG_TARGET::linear
