// A validated and planned call of landmark attention, as every back end receives it.
//
// The plan's key slots are the keys that are not masked, landmarks included. Each query has one
// span, [0, end). The blocks whose landmarks lie in it are its *past* blocks, and the rest of the
// span is its *own* block. So the span of a landmark's own query ends just before that landmark.
#pragma once

#include "plan/bits.h"
#include "problem/attention/problem.h"

namespace attention_grid {

/// The blocks of one sequence. Block `closed` is the open one, after the last landmark.
struct BlockList {
  const int32_t* slots;  ///< Of the landmarks; null when they come every `period` slots.
  int32_t period;
  int32_t closed;
  int32_t keys;

  /// For the open block, `keys`: a slot that lies in no span.
  AG_INLINE int32_t landmark(int32_t block) const {
    if (block >= closed) return keys;
    return slots != nullptr ? slots[block] : block * period + period - 1;
  }

  /// The ordinary keys of a block.
  AG_INLINE Span tokens(int32_t block) const {
    return {block == 0 ? 0 : landmark(block - 1) + 1, landmark(block)};
  }

  /// The number of landmarks before a slot in [0, keys].
  AG_INLINE int32_t block_of(int32_t slot) const {
    if (slots == nullptr) return slot / period;
    return first_where({0, closed}, [this, slot](int32_t block) { return slots[block] >= slot; });
  }
};

/// The arguments that say where the blocks are.
struct LandmarkMarks {
  Strided is_mem;
  Strided key_mask;
  int32_t period = 1;
};

struct LandmarkProblem : Problem {
  int32_t period = 1;
  Table<const int32_t> landmark_slots;  ///< Absent when they come every `period` slots.
  Table<const int32_t> landmark_counts;

  AG_INLINE BlockList blocks(int64_t b) const {
    const int32_t keys = plan.key_count(b, 0);
    if (!landmark_slots) return {nullptr, period, keys / period, keys};
    return {landmark_slots.at(b, 0), period, *landmark_counts.at(b, 0), keys};
  }

  /// A bound that the host knows.
  AG_INLINE int32_t most_landmarks() const { return plan.keys / (landmark_slots ? 1 : period); }

  AG_INLINE int32_t span_end(int64_t b, int32_t query) const {
    return plan.spans.at(b, 0)[query].near.end;
  }
};

/// The past blocks that each query and head retrieves, [B, H, Nq, top_k], best first. Where there
/// are too few, the rest is kNoBlock with a logit of -inf.
struct Choices {
  static constexpr int32_t kNoBlock = -1;

  int32_t top_k = 0;
  int32_t* blocks = nullptr;
  void* logits = nullptr;  ///< Of their landmarks, in the accumulator dtype.
};

/// Whether a logit displaces `last`, the lowest of a list. A NaN does, so that it shows in the row.
template <class Real>
AG_INLINE bool displaces(Real logit, Real last) {
  return !(logit <= last) && last == last;  // NOLINT(misc-redundant-expression)
}

/// Offers a block to one query's list of `size` choices. Blocks come in rising order.
template <class Real>
AG_INLINE void offer(int32_t block, Real logit, int32_t* blocks, Real* logits, int32_t size) {
  int32_t place = size;
  for (; place > 0 && displaces(logit, logits[place - 1]); --place) {
    if (place == size) continue;
    blocks[place] = blocks[place - 1];
    logits[place] = logits[place - 1];
  }
  if (place == size) return;
  blocks[place] = block;
  logits[place] = logit;
}

struct LandmarkKernels {
  void (*forward)(const LandmarkProblem&, Call&);
  void (*backward)(const LandmarkProblem&, const Gradients&, Call&);
  void (*choose_blocks)(const LandmarkProblem&, const Choices&, Call&);
};

}  // namespace attention_grid
