// How hierarchical attention becomes calls of the engine.
//
// A *node* is an aligned run of 2^level tokens; the engine sees nodes in *slots*.
//
// Without a causal rule, one call takes the tokens where they lie. In a second, each node above
// them has one slot, for queries too, and sees the block beside its own.
//
// In the causal form a token sees one block of each level at which it lies in a right-hand block.
// Neighbours share those, so each group of tokens gets a list of them, and a node may have many
// slots. Two tiers of lists, each one span, need about 3.3 slots for each token.
#pragma once

#include "plan/plan.h"

namespace attention_grid::hierarchical {

inline constexpr int32_t kMaxTokens = 1 << 24;
inline constexpr int32_t kMaxLevels = 25;
inline constexpr int32_t kNoNode = -1;

/// The levels in the nearer tier of lists, with that of the tokens.
inline constexpr int32_t kNearLevels = 4;

/// Levels start at multiples of this, so that panels of queries line up with blocks.
inline constexpr int32_t kAlignment = 16;

/// The rows of `stats` beyond two for each token.
inline constexpr int32_t kSpareRows = 512;

/// A list for each group of `block << first` tokens, of the levels [first, first + levels) that it
/// sees. Bit n of the group's number says whether it sees level first + n. Lists are aligned at
/// their ends, and followed by `own` slots for the group's own tokens.
struct Tier {
  int32_t first;
  int32_t levels;
  int32_t own;
  int32_t block;
  int32_t start;

  AG_INLINE int32_t stride() const { return levels * block + own; }
  AG_INLINE int32_t group_of(int32_t token) const { return token / block >> first; }
  AG_INLINE int32_t list_end(int32_t group) const { return start + (group + 1) * stride() - own; }

  /// Where a list starts if it holds the group's levels among the tier's lowest `count`.
  AG_INLINE int32_t list_begin(int32_t group, int32_t count) const {
    int32_t seen = 0;
    for (int32_t bits = group & ((1 << count) - 1); bits != 0; bits &= bits - 1) ++seen;
    return list_end(group) - seen * block;
  }
};

struct Pyramid {
  AG_INLINE Pyramid(int32_t tokens, int64_t block_size, bool listed)
      : length(tokens),
        block(static_cast<int32_t>(lesser<int64_t>(block_size, tokens))),
        causal(listed) {
    const int32_t blocks = ceil_div(length, block);
    while ((blocks - 1) >> levels != 0) ++levels;
    for (int32_t level = 0; level < levels; ++level) {
      starts[level + 1] = starts[level] + round_up(size(level), kAlignment);
    }
    far = {kNearLevels, greater(levels - kNearLevels, 0), 0, block, 0};
    near = {1, lesser(levels, kNearLevels) - 1, 2 * block, block,
            far.list_end(far.group_of(length - 1))};
    slots = causal ? near.list_end(near.group_of(length - 1)) + near.own : nodes() - starts[1];
  }

  AG_INLINE int32_t size(int32_t level) const { return ((length - 1) >> level) + 1; }
  AG_INLINE int32_t nodes() const { return starts[levels]; }

  AG_INLINE int32_t level_of(int32_t node) const {
    int32_t level = 0;
    while (node >= starts[level + 1]) ++level;
    return level;
  }

  AG_INLINE int32_t node_in(int32_t slot) const {
    if (!causal) {
      const int32_t node = starts[1] + slot;
      return node - starts[level_of(node)] < size(level_of(node)) ? node : kNoNode;
    }
    const Tier& tier = slot < near.start ? far : near;
    const int32_t group = (slot - tier.start) / tier.stride();
    int32_t place = slot - tier.list_end(group);
    if (place >= 0) return group * tier.own + place < length ? group * tier.own + place : kNoNode;
    for (int32_t n = 0; n < tier.levels; ++n) {
      if ((group >> n & 1) == 0) continue;
      place += block;
      if (place >= 0) return starts[tier.first + n] + ((group >> n) - 1) * block + place;
    }
    return kNoNode;
  }

  /// Calls `visit(slot)` for each slot of node `index` of a level; negative if it has none.
  template <class Visit>
  AG_INLINE void for_each_slot(int32_t level, int32_t index, const Visit& visit) const {
    if (!causal) return visit(starts[level] - starts[1] + index);
    if (level == 0) return visit(near.list_end(index / near.own) + index % near.own);
    if (index / block % 2 != 0) return;
    const Tier& tier = level < far.first ? near : far;
    const int32_t n = level - tier.first;
    const int32_t first = (index / block + 1) << n;
    const int32_t end = lesser(first + (1 << n), tier.group_of(length - 1) + 1);
    for (int32_t group = first; group < end; ++group) {
      visit(tier.list_begin(group, n + 1) + index % block);
    }
  }

  /// What a token sees in the causal form, or else the nodes that a node sees.
  AG_INLINE RowSpans spans_of(int32_t node) const {
    if (causal) {
      const int32_t pair = near.group_of(node);
      const int32_t group = far.group_of(node);
      return {{near.list_begin(pair, near.levels), near.list_end(pair) + node % near.own + 1},
              {far.list_begin(group, far.levels), far.list_end(group)}};
    }
    const int32_t level = level_of(node);
    const int32_t own = (node - starts[level]) / block;
    const int32_t begin = (level == 0 ? own & ~1 : own ^ 1) * block;
    const int32_t end = lesser(begin + (level == 0 ? 2 : 1) * block, size(level));
    if (end <= begin) return {};
    return {{starts[level] + begin, starts[level] + end}, {}};
  }

  int32_t length;  ///< Positive.
  int32_t block;
  bool causal;
  int32_t levels = 1;                   ///< Level 0 is the tokens themselves.
  int32_t starts[kMaxLevels + 1] = {};  ///< The first node of each.
  Tier near = {};
  Tier far = {};
  int32_t slots = 0;
};

}  // namespace attention_grid::hierarchical
