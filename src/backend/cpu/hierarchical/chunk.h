// Pyramids that stay in cache.
//
// Pooling is too little arithmetic to pay for a trip to memory. So a sequence is cut into aligned
// *chunks*, whose lowest levels see nothing outside them. A worker pools a chunk in its own scratch
// and runs the engine there. Only each chunk's *summit*, one block of nodes, goes to memory.
#pragma once

#include "backend/cpu/tile/rows.h"
#include "backend/cpu/tile/scratch.h"
#include "problem/hierarchical/problem.h"

namespace attention_grid::cpu::AG_TARGET {

using hierarchical::Pyramid;

/// The shape of a chunk of about `tokens` tokens.
Pyramid chunk_shape(const Pyramid& whole, int tokens);

/// The same rows for every sequence and head.
AG_INLINE Strided as_tensor(Tile tile) { return {tile.data, kRealDType, 0, 0, tile.stride, 1}; }

/// The nodes of a pyramid, followed by its summit. Tiles and weights have an entry for each. A row
/// whose weight is 0 is never read, since padding may hold NaN.
class Nodes {
 public:
  Nodes(Arena& arena, const Pyramid& pyramid);

  AG_INLINE int summit() const { return shape.nodes(); }
  AG_INLINE int size() const { return summit() + shape.size(shape.levels); }

  /// Fills `counts` and `shares`, given the counts of the first `length` nodes.
  void count(int length);

  /// Makes each node above level 0 the weighted sum of its children.
  void pool(Tile tile, int width, const Real* weights) const;

  /// From the summit down, adds to each node its parent times its weight, after multiplying it by
  /// `own` if that is given.
  void spread(Tile tile, int width, const Real* weights, const Real* own = nullptr) const;

  const Pyramid& shape;
  Real* counts;  ///< Of valid tokens.
  Real* shares;  ///< Of the parent's count.
};

/// Writes log(count), which is the bias of a node's key.
void write_biases(const Real* counts, Real* biases, int size);

/// What chunks are cut from: the tokens, or the summits of lower chunks.
struct Sequence {
  int32_t length;
  Strided mask;
  const int32_t* origins;  ///< With `mask`. Entry t is row (t + origin) mod length.
  Strided counts;          ///< Of summits, by batch, KV head and row.
};

Sequence sequence_of_tokens(const HierarchicalProblem& problem, Call& call);

/// The place of a chunk.
struct Site {
  int64_t b;
  int32_t kv_head;
  int32_t index;
};

class Chunk : public Nodes {
 public:
  Chunk(Arena& arena, const Pyramid& pyramid);

  /// Finds the rows, counts and shares.
  void assign(const Sequence& sequence, const Site& at);

  /// Reads level 0 from a head of a tensor, and pools the others with `weights`.
  void gather(const Strided& tensor, int32_t head, int width, const Real* weights, Tile to) const;

  /// Writes level 0.
  void scatter(Tile from, const Strided& tensor, int32_t head, int width) const;

  /// Reads level 0 alone.
  void load(const Strided& tensor, int32_t head, int width, Tile to) const;

  Site site = {};
  int length = 0;  ///< The entries of the sequence that it holds.
  int32_t* rows;

 private:
  Rows rows_in(const Strided& tensor, int32_t head, int width) const;

  int64_t* offsets_;
};

}  // namespace attention_grid::cpu::AG_TARGET
