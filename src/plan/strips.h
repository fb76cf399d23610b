// The plan of a neighbourhood, in linear time and memory.
//
// Its axes are t, y and x; a grid of two has no y, and one of one only t. The keys are cut into
// *strips* that are narrow in y and x and run the whole length of t, and lie strip after strip. A
// window then touches two strips, in one run of slots each, and its bits cover only those. Queries
// are sorted by the strip in which their window begins, so that a panel is a patch of the grid.
#pragma once

#include "plan/order.h"

namespace attention_grid {

/// Where a token lies on the three axes.
struct GridPoint {
  Line t;
  Line y;
  Line x;
};

/// The key slots of one strip, for one line of each axis.
struct KeyStrip {
  int32_t base;
  Span y;  ///< Indices of the line, as is the next.
  Span x;

  AG_INLINE int32_t slot(int32_t t, int32_t at_y, int32_t at_x) const {
    return base + (t * (y.end - y.begin) + at_y - y.begin) * (x.end - x.begin) + at_x - x.begin;
  }
};

struct StripGrid {
  WindowAxis t;
  WindowAxis y;
  WindowAxis x;
  int32_t y_half;

  AG_INLINE GridPoint point(int32_t token) const {
    return {t.line_of(token), y.line_of(token), x.line_of(token)};
  }

  /// The strip that holds these indices of the point's lines.
  AG_INLINE KeyStrip strip(const GridPoint& at, int32_t at_y, int32_t at_x) const {
    const Span ys = piece_of(at_y / y.strip_width(), y.strip_width(), at.y.length);
    const Span xs = piece_of(at_x / x.strip_width(), x.strip_width(), at.x.length);
    const int32_t height = ys.end - ys.begin;
    const int32_t before = (at.y.start + ys.begin) * x.size + (at.x.start + xs.begin) * height;
    return {before * t.size + at.t.start * height * (xs.end - xs.begin), ys, xs};
  }
};

struct PlaceKeys {
  StripGrid axes;
  int32_t keys;
  int32_t* rows;  ///< The key map, and after it the number of keys and a 0.

  AG_INLINE void operator()(int64_t /*unused*/, int64_t key) const {
    const GridPoint at = axes.point(static_cast<int32_t>(key));
    const KeyStrip strip = axes.strip(at, at.y.index, at.x.index);
    rows[strip.slot(at.t.index, at.y.index, at.x.index)] = static_cast<int32_t>(key);
    if (key != 0) return;
    rows[keys] = keys;
    rows[keys + 1] = 0;
  }
};

struct StripOrder {
  Plan band;
  StripGrid axes;

  AG_INLINE SortKey operator()(int64_t b, int32_t row) const {
    const int32_t position = band.position(b, row);
    if (!Span{0, band.keys}.holds(position)) return {kHiddenTier};
    const GridPoint at = axes.point(position);
    const Span y = axes.y.window(at.y, axes.y_half);
    if (y.empty()) return {kHiddenTier};
    return {kOrdinaryTier, axes.strip(at, y.begin, axes.x.window(at.x).begin).base};
  }
};

/// One call writes the spans and the words of one query slot.
struct WriteWindows {
  Plan plan;  ///< With its index maps.
  StripGrid axes;
  MaskProgram rest;
  TableGrid grid;
  RowSpans* spans;
  uint64_t* words;

  AG_INLINE void operator()(int64_t table, int64_t slot) const {
    const int64_t b = grid.b(table);
    const int64_t h = grid.h(table);
    const Query query = query_in_row(plan, b, h, plan.query_row(b, h, static_cast<int32_t>(slot)));
    const int32_t count = plan.has_fixed_spans ? 2 * plan.span_words : plan.span_words;
    uint64_t* own = words + (table * plan.queries + slot) * count;
    for (int32_t i = 0; i < count; ++i) own[i] = 0;
    RowSpans result;
    if (Span{0, plan.keys}.holds(query.position)) {
      const GridPoint at = axes.point(query.position);
      result.near = write(query, at, axes.x.window(at.x, plan.has_fixed_spans ? 2 : 0), own);
      if (plan.has_fixed_spans) {
        result.fixed = write(query, at, axes.x.window(at.x, 1), own + plan.span_words);
      }
    }
    spans[table * plan.queries + slot] = result;
  }

  /// The span of the keys that the query sees at the indices `x`, which lie in one strip.
  AG_INLINE Span write(const Query& query, const GridPoint& at, Span x, uint64_t* own) const {
    const Span t = axes.t.window(at.t);
    const Span y = axes.y.window(at.y, axes.y_half);
    if (x.empty() || y.empty()) return {};
    const KeyStrip strip = axes.strip(at, y.begin, x.begin);
    const Span span{strip.slot(t.begin, y.begin, x.begin), strip.slot(t.end - 1, y.end - 1, x.end)};
    const Span band = plan.row_spans(query.b, query.h, query.row).near;
    const int32_t most = axes.x.dilation == 1 ? kCell : 1;
    for (int32_t i = t.begin; i < t.end && plan.span_words != 0; ++i) {
      for (int32_t j = y.begin; j < y.end; ++j) {
        for (int32_t k = x.begin; k < x.end;) {
          const int32_t slot = strip.slot(i, j, k);
          const int32_t row =
              axes.t.offset(at.t, i) + axes.y.offset(at.y, j) + axes.x.offset(at.x, k);
          const int32_t length = lesser(lesser(x.end - k, most), kCell - slot % kCell);
          uint64_t bits = span_bits(band, {row, row + length});
          if (bits != 0 && rest.rule_count > 0) bits &= rest.bits(query, {row, row + length});
          own[slot / kCell - span.begin / kCell] |= bits << slot % kCell;
          k += length;
        }
      }
    }
    return span;
  }
};

template <class Policy>
Plan build_strips(const PlanSpec& spec, Call& call) {
  const StripGrid axes{spec.leaders[0].axis(), spec.leaders[1].axis(), spec.leaders[2].axis(),
                       spec.leaders[1].half};
  Plan plan = spec.band;
  Policy policy(call);
  auto* key_rows = call.allocate<int32_t>(int64_t{plan.keys} + 2);
  policy.for_each(1, plan.keys, 1000, PlaceKeys{axes, plan.keys, key_rows});
  const int32_t* zero = key_rows + plan.keys + 1;

  const TableGrid sequences = spec.structure_grid;
  const Sorted sorted = allocate_sorted(sequences.count(), plan.queries, true, call);
  policy.sort(sequences.count(), plan.queries, StripOrder{plan, axes}, sorted);
  plan.query_rows = sequences.table<const int32_t>(sorted.columns, plan.queries);
  plan.queries_in_order =
      sequences.table<const int32_t>(&sorted.summaries->in_order, kSummaryStride);
  plan.key_rows = {key_rows};
  plan.key_counts = {key_rows + plan.keys};
  plan.keys_in_order = {zero};

  const int64_t section = int64_t{axes.y.strip_width()} * axes.x.strip_width();
  const bool narrowed = plan.lengths || plan.left < kMaxLength || plan.right < kMaxLength;
  if (section > 1 || narrowed || spec.rest.rule_count > 0) {
    plan.span_words =
        static_cast<int32_t>(ceil_div<int64_t>(axes.t.kernel * section - 1, kCell) + 1);
    plan.cells = {zero};
  }
  plan.has_fixed_spans = axes.x.may_straddle();
  const int64_t slots = spec.grid.count() * plan.queries;
  auto* spans = call.allocate<RowSpans>(slots);
  auto* words = call.allocate<uint64_t>(slots * plan.span_words * (plan.has_fixed_spans ? 2 : 1));
  policy.for_each(spec.grid.count(), plan.queries, 5000,
                  WriteWindows{plan, axes, spec.rest, spec.grid, spans, words});
  plan.spans = spec.grid.table<const RowSpans>(spans, plan.queries);
  plan.bitmaps = words;
  return plan;
}

}  // namespace attention_grid
