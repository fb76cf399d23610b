// Panels of queries and blocks of keys: how the kernels walk a plan.
//
// Scores are held transposed, a key to a row and a query to a lane. Maximum and sum are then
// vertical operations, and a span is two comparisons.
#pragma once

#include "backend/cpu/tile/rows.h"
#include "problem/attention/dropout.h"
#include "problem/attention/problem.h"

namespace attention_grid::cpu::AG_TARGET {

/// Keys in a block. The scores of a panel against a block stay in the first-level cache.
inline constexpr int kBlock = 192;

/// The queries of `fold` heads that share keys and a plan. They take turns: member m is slot
/// m / fold of head `head` + m % fold, so that even one query per head fills several lanes.
struct HeadGroup {
  int64_t b;
  int32_t head;
  int32_t kv_head;
  int32_t fold;
  int32_t slots_end = 0;  ///< If not 0, only the query slots before this are members.
};

/// How the heads of a problem divide into head groups.
struct HeadGroups {
  AG_INLINE explicit HeadGroups(const Problem& p)
      : group(p.group()),
        fold(p.plan.shared_by_heads() ? group : 1),
        per_batch(p.heads / fold),
        count(p.batch * per_batch),
        members(int64_t{fold} * p.plan.queries) {}

  AG_INLINE HeadGroup operator[](int64_t index) const {
    const auto head = static_cast<int32_t>(index % per_batch) * fold;
    return {index / per_batch, head, head / group, fold};
  }

  int32_t group;
  int32_t fold;
  int32_t per_batch;
  int64_t count;
  int64_t members;
};

/// The keys that some query sees, among several queries.
struct Reach {
  Span near;
  Span fixed;

  AG_INLINE bool empty() const { return near.empty() && fixed.empty(); }

  AG_INLINE void include(const Reach& other) {
    near = hull(near, other.near);
    fixed = hull(fixed, other.fixed);
  }
};

/// Up to kPanel consecutive members of a head group. Spare lanes of the last vector repeat the last
/// one.
struct Panel {
  void assign(const Problem& problem, const HeadGroup& of, int64_t first, int members);

  /// The part of `block` that some query sees, or a little more.
  Span keys_in(const Plan& plan, Span block) const;

  /// Where each lane's row starts in a tensor with a row for each query.
  void offsets(const Strided& tensor, int64_t* to) const;

  alignas(64) Int near_begin[kPanel];
  Int near_end[kPanel];
  Int fixed_begin[kPanel];
  Int fixed_end[kPanel];
  Int position[kPanel];
  uint32_t dropout_code[kPanel];
  int32_t head[kPanel];
  int32_t slot[kPanel];
  int32_t row[kPanel];

  HeadGroup head_group;
  int count;
  int lanes;  ///< `count` rounded up to whole vectors.
  Reach reach;
  Reach common;  ///< The keys that lie in the spans of all queries.
};

/// The blocks that a reach touches, in rising order. Blocks start at multiples of kBlock, so that a
/// query's sums do not depend on which other panels are worked on with its own.
class Blocks {
 public:
  AG_INLINE explicit Blocks(const Reach& reach)
      : low_(cover(reach.fixed)), high_(cover(reach.near)) {
    if (high_.begin < low_.end) {
      high_ = hull(low_, high_);
      low_ = {};
    }
  }

  /// Block i is [cuts[i], cuts[i + 1]), of at most kBlock slots.
  AG_INLINE Blocks(const int32_t* cuts, int count) : low_{0, count}, cuts_(cuts) {}

  AG_INLINE int count() const { return low_.end - low_.begin + high_.end - high_.begin; }

  AG_INLINE Span operator[](int index) const {
    if (cuts_ != nullptr) return {cuts_[index], cuts_[index + 1]};
    const int low = low_.begin + index;
    const int begin = (low < low_.end ? low : high_.begin + low - low_.end) * kBlock;
    return {begin, begin + kBlock};
  }

 private:
  AG_INLINE static Span cover(Span slots) {
    return slots.empty() ? Span{} : Span{slots.begin / kBlock, ceil_div(slots.end, kBlock)};
  }

  Span low_;
  Span high_;
  const int32_t* cuts_ = nullptr;
};

/// The keys of one block that a run of panels needs.
struct Keys {
  /// Finds each panel's part of `block`. False if no panel sees any of it.
  bool assign(const Problem& problem, Span block, const Panel* panels, int panel_count,
              Span* parts);

  /// Their rows in a tensor with a row for each key. Valid until the next call.
  Rows rows_of(const Strided& tensor, const HeadGroup& head_group, int width);

  AG_INLINE int count() const { return slots.end - slots.begin; }

  /// Where a slot is in the arrays below, and in tiles that were loaded from rows_of().
  AG_INLINE int index(int32_t slot) const { return slot - slots.begin; }

  Span slots;
  bool consecutive;                 ///< Whether the rows are, as the slots are.
  const KvSource* paged = nullptr;  ///< If k and v lie in pages. No gradient then follows.
  int32_t row[kBlock];
  uint32_t dropout_code[kBlock];
  int64_t offsets[kBlock];
};

AG_INLINE Dropout dropout_of(const Problem& problem, const HeadGroup& head_group) {
  return {problem.dropout, *problem.seed, head_group.b};
}

/// Assigns up to `most` panels from member `first` on, and returns their number.
int assign_panels(const Problem& problem, const HeadGroup& head_group, int64_t first, int most,
                  Panel* panels);

}  // namespace attention_grid::cpu::AG_TARGET
