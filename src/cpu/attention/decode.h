// The forward pass for a few queries over many keys, which is bound by memory.
#pragma once

#include "cpu/attention/softmax.h"

namespace attention_grid::cpu::AG_TARGET {

/// The most members of a stack for which Decode beats Tiled.
inline constexpr int kDecodeMembers = lesser(kPanel, greater(8, kLanes));

/// Has the interface of Tiled, for one panel. The head width lies across the lanes, and keys and
/// values are read where they lie, once for the whole head group.
class Decode {
 public:
  Decode(Arena& arena, const Problem& problem, int max_panels);

  void start(const Panel* panels, int count);
  void load_block(Keys& keys, const Stack& stack);
  void meet(int panel, const Meeting& meeting, Logits& logits, Softmax& softmax);
  AG_INLINE Tile values(int /*panel*/, int /*queries*/) const { return sums_; }

  /// The rows of k or v in a block, each a whole number of steps long.
  struct Source {
    DType dtype;
    int width;
    Tile copy;  ///< Null if the rows can be read in place.
    const char* rows[kBlock + 16];
  };

 private:
  static Source source_for(Arena& arena, const Strided& tensor, int width);
  static void locate(const Rows& rows, Source& source);
  void weigh_visible_values(const Meeting& meeting);

  const Problem& problem_;
  Source k_;
  Source v_;
  Tile queries_;
  Tile sums_;
  Tile block_sums_;
  Tile scores_;
  Tile row_;
};

}  // namespace attention_grid::cpu::AG_TARGET
