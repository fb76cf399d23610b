// The forward pass for a few queries over many keys, which is bound by memory.
#pragma once

#include "backend/cpu/attention/decode_rows.h"
#include "backend/cpu/attention/softmax.h"

namespace attention_grid::cpu::AG_TARGET {

/// The most members of a head group for which Decode beats Tiled.
inline constexpr int kDecodeMembers = lesser(kPanel, greater(12, kLanes));

/// Has the interface of Tiled, for one panel. The head dimension lies across the lanes, and keys
/// and values are read where they lie, once for the whole head group.
class Decode {
 public:
  Decode(Arena& arena, const Problem& problem, int max_panels);

  /// Says that each block is met by so many neighbouring heads in turn.
  AG_INLINE void go_abreast(int heads) { abreast_ = heads; }

  void start(const Panel* panels, int count);
  AG_INLINE void load_block(Keys& /*keys*/, const HeadGroup& /*head_group*/) {}
  void meet(int panel, const ScoreTile& score_tile, Logits& logits, Softmax& softmax);
  Tile values(int panel, int queries);

 private:
  Prefetcher plan_prefetches(const ScoreTile& score_tile);
  void find_scores(const Stream& k, int queries, Tile scores, Prefetcher& ahead) const;
  void add_values(const Stream& v, int queries, Tile weights, Tile sums, Prefetcher& ahead) const;

  const Problem& problem_;
  int head_dim_;   // Rounded up to whole steps,
  int value_dim_;  // as is this.
  Tile queries_;
  Tile sums_;
  Tile block_sums_;
  Tile scores_;
  Real* pairs_;  // Of weights.
  DecodedRows k_;
  DecodedRows v_;
  LineList lines_;
  int abreast_ = 1;
#ifndef AG_DOUBLE
  Real query_steps_[kPanel] = {};  // For int8 keys.
#endif
};

}  // namespace attention_grid::cpu::AG_TARGET
