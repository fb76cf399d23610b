// The bodies that turn choices of blocks into attention queries, and gather their gradients.
#pragma once

#include "core/chunk.h"
#include "plan/order.h"
#include "problem/landmark/retrieval.h"

namespace attention_grid::landmark {

/// A tensor whose every row is the given row of `x`, so that any chunk can read or write it.
AG_INLINE Strided one_row(const Strided& x, int64_t b, int64_t h, int64_t i) {
  return {static_cast<char*>(x.data) + x.offset(b, h, i) * size_of(x.dtype),
          x.dtype,
          0,
          0,
          0,
          x.column};
}

/// `head` counts over the batch too.
AG_INLINE int32_t block_of_entry(const Entries& entries, int64_t head, int32_t entry) {
  const LandmarkProblem& p = entries.problem;
  const int32_t top_k = entries.choices.top_k;
  const int32_t query = entry / entries.per_query();
  const int32_t choice = entry % entries.per_query();
  if (choice < top_k)
    return entries.choices.blocks[(head * p.plan.queries + query) * top_k + choice];
  return p.blocks(head / p.heads).block_of(p.span_end(head / p.heads, query));
}

struct ByBlock {
  Entries entries;

  AG_INLINE SortKey operator()(int64_t head, int32_t entry) const {
    const int32_t block = block_of_entry(entries, head, entry);
    return block == Choices::kNoBlock ? SortKey{kHiddenTier} : SortKey{0, block};
  }
};

struct WriteEntrySpans {
  Entries entries;

  AG_INLINE void operator()(int64_t head, int64_t slot) const {
    const LandmarkProblem& p = entries.problem;
    const int64_t b = head / p.heads;
    const int64_t index = head * entries.per_head() + slot;
    const int32_t* order = entries.by_block.columns;
    const int32_t entry = order != nullptr ? order[index] : static_cast<int32_t>(slot);
    const int32_t block = block_of_entry(entries, head, entry);
    const Span visible = {0, p.span_end(b, entry / entries.per_query())};
    const Span span =
        block == Choices::kNoBlock ? Span{} : overlap(p.blocks(b).tokens(block), visible);
    entries.spans[index] = {span.empty() ? Span{} : span, {}};
  }
};

template <class RowChunk>
struct RepeatQuery {
  Entries entries;
  Extents extents;

  AG_INLINE void operator()(int64_t row, int64_t piece) const {
    using Real = typename RowChunk::Real;
    const RowChunk chunk(extents, row, piece);
    const RowIndex& at = chunk.row();
    Real values[RowChunk::kSize];
    chunk.read(entries.problem.q, [&](int i, Real value) { values[i] = value; });
    for (int32_t t = 0; t < entries.per_query(); ++t) {
      chunk.write(one_row(entries.q, at.b, at.h, at.i * entries.per_query() + t),
                  [&](int i) { return values[i]; });
    }
  }
};

template <class Real>
struct GradientTerms {
  Entries entries;
  Strided of_entries;
  const Real* of_logits;
  Real scale;
  Strided result;
  Extents extents;
};

template <class RowChunk>
struct SumQueryGradient : GradientTerms<typename RowChunk::Real> {
  AG_INLINE void operator()(int64_t row, int64_t piece) const {
    using Real = typename RowChunk::Real;
    const Entries& e = this->entries;
    const LandmarkProblem& p = e.problem;
    const RowChunk chunk(this->extents, row, piece);
    const RowIndex& at = chunk.row();
    Real sums[RowChunk::kSize] = {};
    for (int32_t t = 0; t < e.per_query(); ++t) {
      chunk.read(one_row(this->of_entries, at.b, at.h, at.i * e.per_query() + t),
                 [&](int i, Real value) { sums[i] += value; });
      const int64_t choice = row * e.choices.top_k + t;
      if (t == e.choices.top_k || e.choices.blocks[choice] == Choices::kNoBlock) continue;
      const int32_t slot = p.blocks(at.b).landmark(e.choices.blocks[choice]);
      const Real factor = this->of_logits[choice] * this->scale;
      chunk.read(one_row(p.kv.k, at.b, at.h / p.group(), p.plan.key_row(at.b, 0, slot)),
                 [&](int i, Real value) { sums[i] += factor * value; });
    }
    chunk.write(this->result, [&](int i) { return sums[i]; });
  }
};

/// The rows of `extents` are blocks. Each sums over its entries, which the sort made neighbours.
template <class RowChunk>
struct SumLandmarkGradient : GradientTerms<typename RowChunk::Real> {
  AG_INLINE void operator()(int64_t row, int64_t piece) const {
    using Real = typename RowChunk::Real;
    const Entries& e = this->entries;
    const LandmarkProblem& p = e.problem;
    const RowChunk chunk(this->extents, row, piece);
    const RowIndex& at = chunk.row();
    const BlockList list = p.blocks(at.b);
    if (at.i >= list.closed) return;
    Real sums[RowChunk::kSize] = {};
    for (int64_t h = at.h * p.group(); h < (at.h + 1) * p.group(); ++h) {
      const int64_t head = at.b * p.heads + h;
      const int64_t* blocks = e.by_block.ids + head * e.per_head();
      const int32_t count = e.by_block.summaries[head].first_tier_end;
      int32_t slot = first_where({0, count}, [&](int32_t i) { return blocks[i] >= at.i; });
      for (; slot < count && blocks[slot] == at.i; ++slot) {
        const int32_t entry = e.by_block.columns[head * e.per_head() + slot];
        const int32_t query = entry / e.per_query();
        const int32_t t = entry % e.per_query();
        if (t == e.choices.top_k) continue;
        const Real factor = this->of_logits[(head * p.plan.queries + query) * e.choices.top_k + t];
        chunk.read(one_row(p.q, at.b, h, query),
                   [&](int i, Real value) { sums[i] += factor * value; });
      }
    }
    const int32_t key = p.plan.key_row(at.b, 0, list.landmark(static_cast<int32_t>(at.i)));
    chunk.write(one_row(this->result, at.b, at.h, key),
                [&](int i) { return sums[i] * this->scale; });
  }
};

}  // namespace attention_grid::landmark
