// How AFT is cut into tasks, and how a task reaches its part of a tensor.
//
// Channels lie across the lanes. A task takes one chunk of targets through a group of blocks, so it
// exponentiates the chunk's weights once, and is the only one to add to their gradient in its slab.
//
// Where that leaves workers idle, the tasks are cut further in one of two ways that change no
// result. Channels meet only in the gradient of a band or bias, so without one the blocks get
// narrower. Otherwise a chunk is cut into *parts*, which all keep its window.
#pragma once

#include "backend/cpu/simd/math.h"
#include "backend/cpu/tile/scratch.h"
#include "problem/aft/formulas.h"

namespace attention_grid::cpu::AG_TARGET::aft {

// For the lambdas in a loop over vectors, which GCC would otherwise call.
#define AG_FLAT __attribute__((always_inline))

using Sums = AftSums<Vec>;

inline constexpr Real kLowest = kSingle ? -__FLT_MAX__ : -__DBL_MAX__;

/// Loops along the tokens carry this many vectors of channels at once.
inline constexpr int kVectors = kLanes == 16 ? 2 : 4;

/// Narrow blocks start at multiples of this, and so have the vectors of the wide ones.
inline constexpr int32_t kLeastChannels = 32;

AG_INLINE Sums no_sums() { return {splat(kLowest), Vec{}, Vec{}}; }

template <int Run = kLanes / 2>
AG_INLINE Real sum_lanes(Vec x) {
  x = alternate<Run, 0>(x, x) + alternate<Run, 1>(x, x);
  if constexpr (Run > 1) return sum_lanes<Run / 2>(x);
  return x[0];
}

/// Calls `keep(c, compute(c))` for each vector of a row. Several are computed before any is kept,
/// so that their long chains of instructions overlap; the last may then be computed and kept twice.
AG_INLINE void for_vectors(int channels, const auto& compute, const auto& keep) {
  const int last = (channels - 1) / kLanes * kLanes;
  for (int c = 0; c < channels; c += 2 * kLanes) {
    const int next = lesser(c + kLanes, last);
    const auto first = compute(c);
    const auto second = compute(next);
    keep(c, first);
    keep(next, second);
  }
}

/// Some neighbouring channels of one sequence: whole heads.
struct Block {
  int64_t b;
  int32_t first;
  int32_t channels;
};

struct Tiling {
  Tiling(const AftProblem& problem, bool is_backward, const Call& call);

  AG_INLINE int64_t tasks() const { return chunks * parts * groups; }
  AG_INLINE Tokens chunk_with(int64_t token) const {
    const auto begin = static_cast<int32_t>(token / chunk * chunk);
    return {begin, lesser(begin + chunk, p.length)};
  }
  Tokens targets_of(int64_t task) const;
  AG_INLINE int64_t first_block(int64_t group) const { return blocks * group / groups; }
  Block block_at(int64_t index) const;

  /// Calls `body(block)` for each block of a task.
  AG_INLINE void for_blocks(int64_t task, const auto& body) const {
    const int64_t group = task % groups;
    for (int64_t i = first_block(group); i < first_block(group + 1); ++i) body(block_at(i));
  }

  const AftProblem& p;
  bool backward;
  AftReach reach;
  int32_t granule;
  int32_t chunk;        ///< Targets with one window: whole granules, or whole lines of an image.
  int32_t parts = 1;    ///< Of a chunk.
  int32_t most_tokens;  ///< In a chunk or its window.
  int32_t channels;     ///< In a block.
  int32_t width;        ///< The same, rounded up to half of kVectors vectors.
  int64_t chunks;
  int64_t blocks;
  int64_t groups;
  int64_t batch_groups = 1;  ///< Under a kernel, the groups that have the same channels.
  int workers;
  bool whole;   ///< Each window is the whole sequence, so there are no carries.
  bool shared;  ///< Several tasks have that window, and its terms are scaled once for all.

 private:
  void set_channels(int32_t count);
  void add_groups();
};

/// Presents the tokens of a block as a tile: in place where the tensor is laid out like one, and
/// else through a copy. A tensor with one column for each head is spread over the head's channels.
class Port {
 public:
  Port(Arena& arena, const Tiling& tiling, const Strided& tensor, int head_dim = 1);

  void read(Block block, Tokens tokens);

  /// Opens the tile for writing, until `commit`, which sums the channels of each head.
  void open(Block block, Tokens tokens);
  void commit();

  Tile tile{};

 private:
  void copy(bool is_store) const;

  const Strided& tensor_;
  int head_dim_;
  Tile spare_;
  Tile heads_;
  Block block_{};
  Tokens tokens_;
};

}  // namespace attention_grid::cpu::AG_TARGET::aft
