// A pattern compiled for the kernels. All of its tables live on the device of the call.
//
// Kernels work on *slots*: queries and keys in the plan's order. A query slot sees a key slot when
// the key lies in one of the query's two spans and, if the plan has cells, its bit is set.
#pragma once

#include "core/portable.h"

namespace attention_grid {

/// The most queries or keys in a sequence. Sums of two positions then fit in 32 bits.
inline constexpr int32_t kMaxLength = (1 << 30) - 1024;

/// One array for each batch entry and query head; a stride of 0 shares it.
template <class T>
struct Table {
  T* data = nullptr;
  int64_t batch = 0;
  int64_t head = 0;

  AG_INLINE explicit operator bool() const { return data != nullptr; }
  AG_INLINE T* at(int64_t b, int64_t h) const { return data + b * batch + h * head; }
};

/// The slots [begin, end); empty when end <= begin.
struct Span {
  int32_t begin = 0;
  int32_t end = 0;

  AG_INLINE bool empty() const { return end <= begin; }
  AG_INLINE bool holds(int32_t slot) const { return begin <= slot && slot < end; }
};

AG_INLINE Span overlap(Span a, Span b) { return {greater(a.begin, b.begin), lesser(a.end, b.end)}; }

/// The smallest span that covers both.
AG_INLINE Span hull(Span a, Span b) {
  if (a.empty()) return b;
  if (b.empty()) return a;
  return {lesser(a.begin, b.begin), greater(a.end, b.end)};
}

/// Two disjoint spans. `near` moves with the query, as a window or a document does; `fixed` lies
/// before it and holds keys that distant queries share, such as a prefix, global tokens or those
/// before a window that is left out. Kept apart, each has a tight hull over a tile of queries.
struct alignas(16) RowSpans {
  Span near;
  Span fixed;
};

/// What spans cannot express is cut into cells of kCell query slots by kCell key slots.
inline constexpr int32_t kCell = 64;
inline constexpr int32_t kEmptyCell = -1;
inline constexpr int32_t kFullCell = -2;

/// How a plan for the CPU's engine lists what each query has selected. Its index maps then name a
/// row many times, and are no permutations.
struct Selection {
  /// If not 0, each query has its own `key_rows`, so many entries after those of the query before.
  int32_t list_length = 0;

  /// If not 0, a query has a *lead* slot that sees nothing, and one for each block of keys that it
  /// sees. The queries of a chunk share `chunk * (choices + 1)` slots: first their leads, then the
  /// others in the order of their blocks, and then spare ones that see nothing.
  int32_t choices = 0;
  int32_t block_size = 0;

  int32_t chunk = 0;  ///< Queries that are worked on together; 0 in any other plan.

  AG_INLINE explicit operator bool() const { return chunk != 0; }
};

struct Plan {
  int32_t queries = 0;
  int32_t keys = 0;

  /// Permutations from slot to row; the identity when absent. A plan with either has `spans`.
  Table<const int32_t> query_rows;
  Table<const int32_t> key_rows;

  /// [1], always there with `key_rows`: no span reaches past this many slots, and the keys there
  /// may hold NaN.
  Table<const int32_t> key_counts;

  /// [1], with the permutation of the same side: 1 where it has turned out to be the identity.
  Table<const int32_t> queries_in_order;
  Table<const int32_t> keys_in_order;

  /// [1] for each batch entry: its number of keys, within [0, keys]; `keys` when absent.
  Table<const int32_t> lengths;
  bool top_left = false;

  /// [queries], within [0, key_count()). When absent, a query sees the band from `left` before its
  /// position to `right` after it, both within [-kMaxLength, kMaxLength].
  Table<const RowSpans> spans;
  int32_t left = kMaxLength;
  int32_t right = kMaxLength;

  /// Whether some `fixed` span may be non-empty.
  bool has_fixed_spans = false;

  /// Optional [ceil(queries / kCell)][ceil(keys / kCell)]: kEmptyCell, kFullCell, or the number of
  /// a bitmap. A bitmap is kCell words, one for each query, with the cell's first key in bit 0.
  Table<const int32_t> cells;
  const uint64_t* bitmaps = nullptr;

  /// If not 0, each query has bits for its own spans alone, so the plan stays linear in size.
  /// `bitmaps` then has so many words for its `near` span and, with `has_fixed_spans`, as many for
  /// the other, from the cell in which the span begins. They are 0 outside the span, and `cells`
  /// is set but never read.
  int32_t span_words = 0;

  Selection selection;

  AG_INLINE int32_t query_row(int64_t b, int64_t h, int32_t slot) const {
    return query_rows ? query_rows.at(b, h)[slot] : slot;
  }

  AG_INLINE int32_t key_row(int64_t b, int64_t h, int32_t slot) const {
    return key_rows ? key_rows.at(b, h)[slot] : slot;
  }

  AG_INLINE int32_t length(int64_t b) const { return lengths ? *lengths.at(b, 0) : keys; }

  AG_INLINE int32_t key_count(int64_t b, int64_t h) const {
    return key_counts ? *key_counts.at(b, h) : length(b);
  }

  /// Where a query row sits among the key rows.
  AG_INLINE int32_t position(int64_t b, int32_t row) const {
    return top_left ? row : row + length(b) - queries;
  }

  AG_INLINE RowSpans row_spans(int64_t b, int64_t h, int32_t slot) const {
    if (spans) return spans.at(b, h)[slot];
    const int32_t at = position(b, slot);
    return {overlap({at - left, at + right + 1}, {0, length(b)}), {}};
  }

  /// Needs `cells`.
  AG_INLINE int32_t cell(int64_t b, int64_t h, int32_t query_cell, int32_t key_cell) const {
    if (span_words != 0) return 0;
    return cells.at(b, h)[int64_t{query_cell} * ceil_div(keys, kCell) + key_cell];
  }

  /// The words of the query slot that has this entry of `spans`. Needs `span_words`.
  AG_INLINE const uint64_t* words_of(const RowSpans* own) const {
    return bitmaps + (own - spans.data) * (has_fixed_spans ? 2 * span_words : span_words);
  }

  /// The bits of one query slot for the keys of one cell. Needs `cells`.
  AG_INLINE uint64_t row_bits(int64_t b, int64_t h, int32_t slot, int32_t key_cell) const {
    if (span_words != 0) {
      const RowSpans& own = spans.at(b, h)[slot];
      const uint64_t* words = words_of(&own);
      uint64_t bits = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // Both spans at once would make the forward kernel spill registers.
#endif
      for (int i = 0; i < (has_fixed_spans ? 2 : 1); ++i, words += span_words) {
        const int32_t word = key_cell - (i == 0 ? own.near.begin : own.fixed.begin) / kCell;
        if (word >= 0 && word < span_words) bits |= words[word];
      }
      return bits;
    }
    const int32_t entry = cell(b, h, slot / kCell, key_cell);
    if (entry < 0) return entry == kFullCell ? ~uint64_t{0} : 0;
    return bitmaps[int64_t{entry} * kCell + slot % kCell];
  }

  /// Whether all heads have the same plan, so that a head group can share tiles.
  AG_INLINE bool shared_by_heads() const {
    return (query_rows.head | key_rows.head | key_counts.head | spans.head | cells.head) == 0;
  }
};

}  // namespace attention_grid
