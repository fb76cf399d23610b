// The work of linear cost around the engine's calls. Tables, weights and stats are fp32.
#pragma once

#include "core/call.h"
#include "problem/hierarchical/pyramid.h"

namespace attention_grid::cuda::hierarchical {

using attention_grid::hierarchical::kNoNode;
using attention_grid::hierarchical::Pyramid;

/// The columns of a table of weights, which has a row for each node.
inline constexpr int kOwn = 0;    ///< Of its slots in the node.
inline constexpr int kUp = 1;     ///< Between the node and its parent.
inline constexpr int kCount = 2;  ///< Only in Layout::means: the node's valid tokens.

/// The pyramids of a batch. Token t of a pyramid is row (t + origin) mod length of the tensors.
struct Layout {
  Pyramid pyramid;
  int64_t batch;
  int64_t tables;  ///< One for each sequence if there is a mask, else 1.
  int32_t queries;
  Strided mask;

  int32_t* origins;
  Strided means;  ///< The weights under which a slot holds the mean of its node.
  Strided bias;   ///< log(count) for each slot.
  Table<RowSpans> spans;
  Table<RowSpans> token_spans;  ///< For the call on the tokens themselves, if there is one.
  Strided token_bias;  ///< For the same. Both calls need one, to have the same unit of logits.

  AG_INLINE int32_t origin(int64_t b) const { return mask ? origins[b] : 0; }

  /// A node's row in a table. Level 0 is in the order of the tensors' rows.
  AG_INLINE int32_t entry(int64_t b, int32_t node) const {
    return node < pyramid.length ? row_of(b, node) : node;
  }

  AG_INLINE int32_t row_of(int64_t b, int32_t token) const {
    const int32_t row = token + origin(b);
    return row < pyramid.length ? row : row - pyramid.length;
  }
};

/// A linear map between the rows of tokens and those of slots, which have the same dtype. A token
/// that has no slot stands in for it.
struct Transfer {
  Strided weights;
  Strided tokens;
  Strided slots;
  int32_t heads;
  int32_t width;
};

/// Fills the tables of `layout`.
void prepare(const Layout& layout, const Call& call);

/// A node is the weighted sum of its children, and a slot holds its node.
void pool(const Layout& layout, const Transfer& transfer, Call& call);

/// Each node, down to the tokens, is the weighted sum of its slots and its parent. Overwrites the
/// slots too.
void spread(const Layout& layout, const Transfer& transfer, Call& call);

/// Given the engine's `stats` for each node, writes the weights under which spread() joins the
/// results of a token's nodes into one softmax, and replaces them by those of that softmax.
void share(const Layout& layout, int32_t heads, const Strided& stats, float unit,
           const Strided& weights, const Call& call);

/// Minus the product of each row of `a` and `b`.
void negative_dots(const Strided& a, const Strided& b, Extents extents, const Strided& dots,
                   const Call& call);

}  // namespace attention_grid::cuda::hierarchical
