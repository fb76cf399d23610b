// Which tiles of a plan hold visible pairs, seen from the queries and from the keys.
#pragma once

#include "backend/cuda/ptx/warp.h"
#include "core/call.h"
#include "plan/bits.h"
#include "problem/attention/problem.h"

namespace attention_grid::cuda {

/// How much of a tile is visible. `some` is always a safe answer.
enum class Cover : uint8_t { none, some, all };

AG_DEVICE bool covers(Span outer, Span inner) {
  return outer.begin <= inner.begin && inner.end <= outer.end;
}

/// The tiles of `size` slots that a span touches.
AG_DEVICE Span tiles_of(Span slots, int32_t size) {
  return slots.empty() ? Span{} : Span{slots.begin / size, ceil_div(slots.end, size)};
}

/// The key slots that the spans of a run of queries reach.
struct Reach {
  RowSpans any;    ///< Hulls: no query sees a key outside them.
  RowSpans every;  ///< Intersections: these lie in the spans of each query.

  AG_DEVICE Span extent() const { return hull(any.near, any.fixed); }

  AG_DEVICE Cover cover(Span keys) const {
    if (covers(every.near, keys) || covers(every.fixed, keys)) return Cover::all;
    const bool missed = overlap(any.near, keys).empty() && overlap(any.fixed, keys).empty();
    return missed ? Cover::none : Cover::some;
  }
};

/// For a plan without `spans`. Here and below, `slots` is non-empty and within the plan's queries.
AG_DEVICE Reach band_reach(const Plan& plan, int64_t b, Span slots) {
  const int32_t first = plan.position(b, slots.begin);
  const int32_t last = first + (slots.end - 1 - slots.begin);
  const Span keys{0, plan.length(b)};
  return {{overlap({first - plan.left, last + plan.right + 1}, keys), {}},
          {overlap({last - plan.left, first + plan.right + 1}, keys), {}}};
}

/// A warp-wide call.
AG_DEVICE Reach reach_of(const Plan& plan, int64_t b, int32_t h, Span slots) {
  if (!plan.spans) return band_reach(plan, b, slots);
  Reach reach{{}, {{0, kMaxLength}, {0, kMaxLength}}};
  for (int32_t slot = slots.begin + ptx::lane(); slot < slots.end; slot += 32) {
    const RowSpans row = plan.spans.at(b, h)[slot];
    reach.any = {hull(reach.any.near, row.near), hull(reach.any.fixed, row.fixed)};
    reach.every = {overlap(reach.every.near, row.near), overlap(reach.every.fixed, row.fixed)};
  }
  const auto any = [](Span s) {
    return Span{ptx::warp_min(s.empty() ? kMaxLength : s.begin),
                ptx::warp_max(s.empty() ? 0 : s.end)};
  };
  const auto every = [](Span s) { return Span{ptx::warp_max(s.begin), ptx::warp_min(s.end)}; };
  return {{any(reach.any.near), any(reach.any.fixed)},
          {every(reach.every.near), every(reach.every.fixed)}};
}

/// Narrows what the spans say of a tile by the plan's cells, if it has any.
AG_DEVICE Cover with_cells(Cover cover, const Plan& plan, int64_t b, int32_t h, Span slots,
                           Span keys) {
  if (!plan.cells || cover == Cover::none) return cover;
  const Span rows = tiles_of(slots, kCell);
  const Span columns = tiles_of(overlap(keys, {0, plan.keys}), kCell);
  bool none = true;
  bool all = cover == Cover::all;
  AG_NO_UNROLL
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    AG_NO_UNROLL
    for (int32_t column = columns.begin; column < columns.end; ++column) {
      const int32_t cell = plan.cell(b, h, row, column);
      none = none && cell == kEmptyCell;
      all = all && cell == kFullCell;
    }
  }
  return none ? Cover::none : all ? Cover::all : Cover::some;
}

/// The keys of one cell that a query slot with these spans sees.
AG_DEVICE uint64_t visible_bits(const Plan& plan, int64_t b, int32_t h, int32_t slot,
                                const RowSpans& spans, int32_t key_cell) {
  const Span keys{key_cell * kCell, (key_cell + 1) * kCell};
  uint64_t bits = span_bits(spans.near, keys);
  if (plan.has_fixed_spans) bits |= span_bits(spans.fixed, keys);
  if (plan.cells && bits != 0) bits &= plan.row_bits(b, h, slot, key_cell);
  return bits;
}

/// The same for a plan without `span_words`, in fewer registers.
AG_DEVICE uint64_t visible_cell_bits(const Plan& plan, int64_t b, int32_t h, int32_t slot,
                                     const RowSpans& spans, int32_t key_cell) {
  const Span keys{key_cell * kCell, (key_cell + 1) * kCell};
  uint64_t bits = span_bits(spans.near, keys);
  if (plan.has_fixed_spans) bits |= span_bits(spans.fixed, keys);
  if (!plan.cells || bits == 0) return bits;
  const int32_t entry =
      plan.cells.at(b, h)[int64_t{slot / kCell} * ceil_div(plan.keys, kCell) + key_cell];
  if (entry < 0) return entry == kFullCell ? bits : 0;
  return bits & plan.bitmaps[int64_t{entry} * kCell + slot % kCell];
}

/// The transpose of a plan's spans, by cells. Both tables are absent for a band.
struct KeyIndex {
  Table<Reach> reaches;  ///< Of each kCell query slots.
  Table<Span> readers;   ///< For each kCell key slots, the hull of the query cells that reach it.

  /// A hull of the query slots that see any of `keys`.
  AG_DEVICE Span queries_of(const Plan& plan, int64_t b, int32_t h, Span keys) const {
    keys = overlap(keys, {0, plan.key_count(b, h)});
    if (keys.empty()) return {};
    if (!plan.spans) {
      const int64_t shift = plan.position(b, 0);
      const int64_t limit = plan.queries;
      return {static_cast<int32_t>(clamped<int64_t>(keys.begin - shift - plan.right, 0, limit)),
              static_cast<int32_t>(clamped<int64_t>(keys.end - shift + plan.left, 0, limit))};
    }
    const Span columns = tiles_of(keys, kCell);
    Span cells;
    for (int32_t column = columns.begin; column < columns.end; ++column) {
      cells = hull(cells, readers.at(b, h)[column]);
    }
    return cells.empty() ? Span{}
                         : Span{cells.begin * kCell, lesser(cells.end * kCell, plan.queries)};
  }

  /// The cover of the tile of query cell `cell` and `keys`, by spans and cells.
  AG_DEVICE Cover cover(const Plan& plan, int64_t b, int32_t h, int32_t cell, Span keys) const {
    const Span slots{cell * kCell, lesser((cell + 1) * kCell, plan.queries)};
    const Reach reach = plan.spans ? reaches.at(b, h)[cell] : band_reach(plan, b, slots);
    return with_cells(reach.cover(keys), plan, b, h, slots, keys);
  }
};

KeyIndex index_keys(const Problem& problem, Call& call);

struct Tile {
  int32_t index = -1;
  bool full = false;

  AG_DEVICE explicit operator bool() const { return index >= 0; }
};

/// Visits the tiles of a range that hold visible pairs, in rising order. The lanes of a warp
/// classify 32 tiles at a time, so a run of empty tiles costs little.
class TileWalk {
 public:
  AG_DEVICE explicit TileWalk(Span tiles) : last_(tiles.begin - 1), end_(tiles.end) {}

  /// A warp-wide call. `classify(index)` gives a tile's Cover.
  template <class Classify>
  AG_DEVICE Tile next(const Classify& classify) {
    return next(classify, end_);
  }

  /// For a kernel that keeps the end of the range in shared memory, to spare a register.
  template <class Classify>
  AG_DEVICE Tile next(const Classify& classify, const int32_t& end) {
    while (pending_ == 0) {
      if (last_ + 1 >= end) return {};
      const int32_t index = last_ + 1 + ptx::lane();
      const Cover cover = index < end ? classify(index) : Cover::none;
      pending_ = ptx::ballot(cover != Cover::none);
      full_ = ptx::ballot(cover == Cover::all);
      if (pending_ == 0) last_ += 32;
    }
    const int skipped = __ffs(static_cast<int>(pending_)) - 1;
    const bool full = (full_ >> skipped & 1) != 0;
    last_ += skipped + 1;
    pending_ = pending_ >> skipped >> 1;
    full_ = full_ >> skipped >> 1;
    return {last_, full};
  }

 private:
  int32_t last_;
  int32_t end_;
  uint32_t pending_ = 0;  ///< Bit n of both stands for tile last_ + 1 + n.
  uint32_t full_ = 0;
};

}  // namespace attention_grid::cuda
