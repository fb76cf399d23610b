// The sort keys and the elementwise steps of sparse::Kernels. A sort has a row for each head of
// each sequence, and every other body a row for each token of each sequence.
#pragma once

#include <cstring>

#include "core/aligned_rows.h"
#include "core/policy.h"
#include "core/reals.h"
#include "problem/sparse/problem.h"

namespace attention_grid::sparse {

inline constexpr int32_t kLeftOut = kTiers - 1;

/// A flat index cut into two axes, of which the inner one has `size` entries.
struct Split {
  int64_t outer;
  int64_t inner;

  AG_INLINE Split(int64_t index, int64_t size) : outer(index / size), inner(index - outer * size) {}
};

template <class Real>
struct FindBucket {
  Hashing t;

  AG_INLINE void operator()(int64_t row, int64_t h) const {
    const auto [b, i] = Split(row, t.extents.rows);
    const auto directions = static_cast<int32_t>(t.extents.columns);
    const int64_t first = t.projections.offset(b, h, i);
    Real highest = load_real<Real>(t.projections, first);
    Real lowest = highest;
    int32_t highest_at = 0;
    int32_t lowest_at = 0;
    for (int32_t c = 1; c < directions; ++c) {
      const Real p = load_real<Real>(t.projections, first + c * t.projections.column);
      highest_at += (c - highest_at) * static_cast<int32_t>(p > highest);
      highest = greater(highest, p);
      if (directions + c == t.buckets) break;
      lowest_at += (c - lowest_at) * static_cast<int32_t>(p < lowest);
      lowest = lesser(lowest, p);
    }
    const bool negated = t.buckets > 1 && -lowest > highest;
    *t.ids.at<int64_t>(b, h, i) = negated ? directions + lowest_at : highest_at;
  }
};

struct OrderKey {
  Ordering t;

  AG_INLINE SortKey operator()(int64_t row, int32_t i) const {
    const auto [b, h] = Split(row, t.extents.heads);
    if (t.ids) return {0, t.ids.integer(b, h, i)};
    return {t.keep.flag(b, h, i) ? 0 : kLeftOut, 0};
  }
};

struct WriteOrder {
  Ordering t;
  Sorted sorted;

  AG_INLINE void operator()(int64_t row, int64_t h) const {
    const auto [b, i] = Split(row, t.extents.rows);
    const int64_t place = (b * t.extents.heads + h) * t.extents.rows + i;
    *t.index.at<int64_t>(b, h, i) = sorted.columns[place];
    if (t.sorted_ids) *t.sorted_ids.at<int64_t>(b, h, i) = sorted.ids[place];
  }
};

struct WriteCount {
  Ordering t;
  Sorted sorted;

  AG_INLINE void operator()(int64_t b, int64_t h) const {
    *t.counts.at<int64_t>(b, h) = sorted.summaries[b * t.extents.heads + h].first_tier_end;
  }
};

struct PadSlot {
  Padding t;

  AG_INLINE void operator()(int64_t row, int64_t h) const {
    const auto [b, i] = Split(row, t.extents.rows);
    *t.out.at<int64_t>(b, h, i) = i < t.counts.integer(b, h) ? t.index.integer(b, h, i) : t.pad;
  }
};

/// The bodies that move tokens each take a run of columns: a whole row on the host, and on a GPU 16
/// bytes where the rows are made of such pieces, else one column.
template <bool OnHost>
struct Runs {
  struct alignas(16) Piece {
    uint64_t halves[2];
  };

  int64_t width;
  int64_t length;

  explicit Runs(const Selection& t) : width(t.extents.columns), length(OnHost ? width : 1) {
    if (!OnHost && has_aligned_rows(t.all, width) && has_aligned_rows(t.selected, width)) {
      length = int64_t{sizeof(Piece)} / size_of(t.all.dtype);
    }
  }

  AG_INLINE int64_t per_head() const { return OnHost ? 1 : width / length; }

  /// Writes zeros if there is no source.
  AG_INLINE void copy(const Strided& source, bool has_source, int64_t from, const Strided& target,
                      int64_t to) const {
    const int size = size_of(target.dtype);
    const char* in = has_source ? static_cast<const char*>(source.data) + from * size : nullptr;
    char* out = static_cast<char*>(target.data) + to * size;
    if constexpr (OnHost) {
      const bool adjacent = source.column == 1 && target.column == 1;
      const auto bytes = static_cast<std::size_t>(adjacent ? width * size : size);
      for (int64_t c = 0; c < (adjacent ? 1 : width); ++c) {
        char* piece = out + c * target.column * size;
        has_source ? memcpy(piece, in + c * source.column * size, bytes) : memset(piece, 0, bytes);
      }
    } else {
      if (length > 1) return copy_one<Piece>(in, out);
      if (size == 1) copy_one<uint8_t>(in, out);
      if (size == 2) copy_one<uint16_t>(in, out);
      if (size == 4) copy_one<uint32_t>(in, out);
      if (size == 8) copy_one<uint64_t>(in, out);
    }
  }

  template <class Bits>
  static AG_INLINE void copy_one(const void* in, void* out) {
    *static_cast<Bits*>(out) = in == nullptr ? Bits{} : *static_cast<const Bits*>(in);
  }
};

template <bool OnHost>
struct GatherRun {
  Selection t;
  Runs<OnHost> runs;

  AG_INLINE void operator()(int64_t row, int64_t column) const {
    const auto [b, m] = Split(row, t.count);
    const auto [h, run] = Split(column, runs.per_head());
    const int64_t c = run * runs.length;
    const int64_t i = t.index.integer(b, h, m);
    const bool exists = 0 <= i && i < t.extents.rows;
    runs.copy(t.all, exists, t.all.offset(b, h, exists ? i : 0, c), t.selected,
              t.selected.offset(b, h, m, c));
  }
};

struct IndexKey {
  Selection t;

  AG_INLINE SortKey operator()(int64_t row, int32_t m) const {
    const auto [b, h] = Split(row, t.extents.heads);
    return {0, clamped<int64_t>(t.index.integer(b, h, m), -1, t.extents.rows)};
  }
};

/// Each row of `all` looks up the rows that it went to, so that sums need no atomics.
template <class Real, bool OnHost>
struct SumRun {
  Selection t;
  Runs<OnHost> runs;
  Sorted sorted;

  AG_INLINE void operator()(int64_t row, int64_t column) const {
    const auto [b, i] = Split(row, t.extents.rows);
    const auto [h, run] = Split(column, runs.per_head());
    const int64_t first_column = run * runs.length;
    const int64_t* ids = sorted.ids + (b * t.extents.heads + h) * t.count;
    const int32_t* slots = sorted.columns + (b * t.extents.heads + h) * t.count;
    int32_t begin = 0;
    for (int32_t left = t.count; left > 0; left /= 2) {
      if (ids[begin + left / 2] < i) begin += left - left / 2;
    }
    int32_t end = begin;
    while (end < t.count && ids[end] == i) ++end;

    if (end - begin <= 1) {
      const int64_t from = t.selected.offset(b, h, end > begin ? slots[begin] : 0, first_column);
      runs.copy(t.selected, end > begin, from, t.all, t.all.offset(b, h, i, first_column));
      return;
    }
    for (int64_t c = first_column; c < first_column + runs.length; ++c) {
      Real sum = 0;
      for (int32_t place = begin; place < end; ++place) {
        sum += load_real<Real>(t.selected, t.selected.offset(b, h, slots[place], c));
      }
      store_real(t.all, t.all.offset(b, h, i, c), sum);
    }
  }
};

/// An entry of the list that merge() sorts, which has the side that wins ties first.
struct Entry {
  bool is_key;
  int32_t index;
  int64_t position;

  AG_INLINE Entry(const Merging& t, int64_t b, int64_t h, int32_t column) {
    const auto first_side =
        static_cast<int32_t>(t.keys_first ? t.extents.rows - t.query_count : t.query_count);
    is_key = (column < first_side) == t.keys_first;
    index = column < first_side ? column : column - first_side;
    position = (is_key ? t.k_positions : t.q_positions).integer(b, h, index);
  }
};

struct PositionKey {
  Merging t;

  AG_INLINE SortKey operator()(int64_t row, int32_t column) const {
    const auto [b, h] = Split(row, t.extents.heads);
    const int64_t position = Entry(t, b, h, column).position;
    return {position < 0 ? kLeftOut : 0, greater<int64_t>(position, 0)};
  }
};

struct WriteSlot {
  Merging t;
  Sorted sorted;

  AG_INLINE void operator()(int64_t row, int64_t h) const {
    const auto [b, slot] = Split(row, t.extents.rows);
    const Entry entry(t, b, h, sorted.columns[(b * t.extents.heads + h) * t.extents.rows + slot]);
    const int64_t index = entry.position < 0 ? -1 : entry.index;
    *t.queries.at<int64_t>(b, h, slot) = entry.is_key ? -1 : index;
    *t.keys.at<int64_t>(b, h, slot) = entry.is_key ? index : -1;
    if (!entry.is_key) *t.slots.at<int64_t>(b, h, entry.index) = slot;
  }
};

}  // namespace attention_grid::sparse
