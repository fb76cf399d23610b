// Cells and bitmaps, for what spans cannot express. The bodies below run in their order.
#pragma once

#include "plan/spec.h"

namespace attention_grid {

/// kCell query slots or key slots.
struct Strip {
  RowSpans reach;       ///< Of queries: the hull of their spans.
  Span rows;            ///< The hull of their rows.
  uint64_t run_starts;  ///< Of keys: the slots whose row does not follow the row before.
};

struct CellTables {
  Plan plan;  ///< With its index maps.
  TableGrid grid;
  int32_t query_cells;
  int32_t key_cells;
  RowSpans* spans;
  Strip* strips;  ///< [table][query_cells + key_cells].
  int32_t* cells;
  uint64_t* bitmaps;

  AG_INLINE Strip& query_strip(int64_t table, int64_t cell) const {
    return strips[table * (query_cells + key_cells) + cell];
  }
  AG_INLINE Strip& key_strip(int64_t table, int64_t cell) const {
    return query_strip(table, query_cells + cell);
  }
  AG_INLINE RowSpans* spans_of(int64_t table) const { return spans + table * plan.queries; }
  AG_INLINE int32_t* cell_row(int64_t table, int64_t query_cell) const {
    return cells + (table * query_cells + query_cell) * key_cells;
  }
  AG_INLINE uint64_t& word(int32_t bitmap, int32_t slot) const {
    return bitmaps[int64_t{bitmap} * kCell + slot % kCell];
  }
};

struct SummariseStrips : CellTables {
  AG_INLINE void operator()(int64_t table, int64_t index) const {
    const int64_t b = grid.b(table);
    const int64_t h = grid.h(table);
    const bool of_keys = index >= query_cells;
    const Span slots = of_keys ? piece_of(index - query_cells, kCell, plan.key_count(b, h))
                               : piece_of(index, kCell, plan.queries);
    Strip strip{};
    for (int32_t slot = slots.begin, next_row = -1; slot < slots.end; ++slot) {
      const int32_t row = of_keys ? plan.key_row(b, h, slot) : plan.query_row(b, h, slot);
      strip.rows = hull(strip.rows, {row, row + 1});
      strip.run_starts |= uint64_t{row != next_row} << (slot - slots.begin);
      next_row = row + 1;
      if (of_keys) continue;
      const RowSpans own = spans_of(table)[slot];
      strip.reach = {hull(strip.reach.near, own.near), hull(strip.reach.fixed, own.fixed)};
    }
    query_strip(table, index) = strip;
  }
};

/// A cell that needs a bitmap gets its own index for a number.
struct ClassifyCells : CellTables {
  MaskProgram rest;

  AG_INLINE void operator()(int64_t row, int64_t key_cell) const {
    const int64_t table = row / query_cells;
    const Strip& queries = query_strip(table, row % query_cells);
    const Span slots = piece_of(key_cell, kCell, plan.keys);
    Coverage verdict = Coverage::none;
    if (!overlap(queries.reach.near, slots).empty() ||
        !overlap(queries.reach.fixed, slots).empty()) {
      const int64_t b = grid.b(table);
      const int64_t h = grid.h(table);
      verdict = rest.covers({query_in_row(plan, b, h, queries.rows.begin),
                             query_in_row(plan, b, h, queries.rows.end - 1),
                             key_strip(table, key_cell).rows});
    }
    const int64_t index = row * key_cells + key_cell;
    cells[index] = verdict == Coverage::none  ? kEmptyCell
                   : verdict == Coverage::all ? kFullCell
                                              : static_cast<int32_t>(index & INT32_MAX);
  }
};

/// One call writes the words of `run` query slots, a divisor of kCell, in one bitmap.
struct WriteBitmaps : CellTables {
  MaskProgram rest;
  int32_t run;

  AG_INLINE void operator()(int64_t row, int64_t key_cell) const {
    const int32_t pieces = query_cells * (kCell / run);
    const int64_t table = row / pieces;
    const Span slots = piece_of(row % pieces, run, query_cells * kCell);
    const int32_t bitmap = cell_row(table, slots.begin / kCell)[key_cell];
    if (bitmap < 0) return;
    for (int32_t slot = slots.begin; slot < slots.end; ++slot) word(bitmap, slot) = 0;

    const int64_t b = grid.b(table);
    const int64_t h = grid.h(table);
    const Span keys = piece_of(key_cell, kCell, plan.key_count(b, h));
    for (uint64_t starts = key_strip(table, key_cell).run_starts; starts != 0;) {
      const int32_t begin = lowest_bit(starts);
      starts &= starts - 1;
      const int32_t end = starts != 0 ? lowest_bit(starts) : keys.end - keys.begin;
      const int32_t key_row = plan.key_row(b, h, keys.begin + begin);
      for (int32_t slot = slots.begin; slot < lesser(slots.end, plan.queries); ++slot) {
        const Query query = query_in_row(plan, b, h, plan.query_row(b, h, slot));
        word(bitmap, slot) |= rest.bits(query, {key_row, key_row + end - begin}) << begin;
      }
    }
  }
};

/// Shrinks the spans of `run` query slots, a divisor of kCell, to their first and last set bits.
struct TightenSpans : CellTables {
  int32_t run;

  AG_INLINE void operator()(int64_t table, int64_t piece) const {
    const Span slots = piece_of(piece, run, plan.queries);
    const int32_t* row = cell_row(table, slots.begin / kCell);
    const RowSpans reach = query_strip(table, slots.begin / kCell).reach;
    const RowSpans used = {occupied(row, reach.near), occupied(row, reach.fixed)};
    for (int32_t slot = slots.begin; slot < slots.end; ++slot) {
      RowSpans& own = spans_of(table)[slot];
      own = {tighten(row, slot, overlap(own.near, used.near)),
             tighten(row, slot, overlap(own.fixed, used.fixed))};
    }
  }

  AG_INLINE static Span occupied(const int32_t* row, Span span) {
    int32_t first = span.begin / kCell;
    int32_t last = ceil_div(span.end, kCell);
    while (first < last && row[first] == kEmptyCell) ++first;
    while (first < last && row[last - 1] == kEmptyCell) --last;
    return {first * kCell, last * kCell};
  }

  AG_INLINE uint64_t visible(const int32_t* row, int32_t slot, Span span, int32_t cell) const {
    if (row[cell] == kEmptyCell) return 0;
    const uint64_t inside = span_bits(span, {cell * kCell, (cell + 1) * kCell});
    return row[cell] == kFullCell ? inside : inside & word(row[cell], slot);
  }

  AG_INLINE Span tighten(const int32_t* row, int32_t slot, Span span) const {
    if (span.empty()) return {};
    int32_t first = span.begin / kCell;
    int32_t last = (span.end - 1) / kCell;
    while (first <= last && visible(row, slot, span, first) == 0) ++first;
    if (first > last) return {};
    while (visible(row, slot, span, last) == 0) --last;
    return {first * kCell + lowest_bit(visible(row, slot, span, first)),
            last * kCell + highest_bit(visible(row, slot, span, last)) + 1};
  }
};

/// Drops the bitmaps that the tight spans have made needless, as all are for a causal mask.
struct SettleCells : CellTables {
  AG_INLINE void operator()(int64_t row, int64_t key_cell) const {
    int32_t& cell = cells[row * key_cells + key_cell];
    if (cell < 0) return;
    uint64_t any = 0;
    uint64_t all = ~uint64_t{0};
    for (int32_t slot = 0; slot < kCell; ++slot) {
      any |= word(cell, slot);
      all &= word(cell, slot);
    }
    if (any == 0 || ~all == 0) {
      cell = any == 0 ? kEmptyCell : kFullCell;
      return;
    }
    const RowSpans* own = spans_of(row / query_cells);
    const Span slots = piece_of(row % query_cells, kCell, plan.queries);
    const Span keys = piece_of(key_cell, kCell, plan.keys);
    uint64_t seen = 0;
    uint64_t hidden = 0;
    for (int32_t slot = slots.begin; slot < slots.end; ++slot) {
      const uint64_t inside = span_bits(own[slot].near, keys) | span_bits(own[slot].fixed, keys);
      seen |= inside & word(cell, slot);
      hidden |= inside & ~word(cell, slot);
      if (seen != 0 && hidden != 0) return;
    }
    cell = seen == 0 ? kEmptyCell : kFullCell;
  }
};

}  // namespace attention_grid
