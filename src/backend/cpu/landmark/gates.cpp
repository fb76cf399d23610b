#include "backend/cpu/landmark/gates.h"

#include "backend/cpu/attention/columns.h"
#include "backend/cpu/stats.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

AG_INLINE Vec inverse_or_zero(Vec sum) { return sum == 0 ? Vec{} : 1 / sum; }

/// The rows of a score tile that hold a block's tokens. Every span starts at slot 0, so a
/// score tile starts where its tile of keys does.
AG_INLINE Span rows_of(const ScoreTile& score_tile, Span tokens) {
  const Span slots = overlap(tokens, score_tile.slots);
  return slots.empty()
             ? Span{}
             : Span{slots.begin - score_tile.slots.begin, slots.end - score_tile.slots.begin};
}

/// The sum of weights times gradients. A weight of 0 keeps a NaN out.
AG_INLINE Vec weighted_sum(Tile weights, Tile gradient, int count) {
  constexpr int kChains = 4;
  Vec sums[kChains] = {};
  const auto add = [=](int key, Vec sum) {
    const Vec weight = load(weights[key]);
    return weight == 0 ? sum : fma(weight, load(gradient[key]), sum);
  };
  int key = 0;
  for (; key + kChains <= count; key += kChains) {
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) sums[i] = add(key + i, sums[i]);
  }
  for (; key < count; ++key) sums[0] = add(key, sums[0]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

}  // namespace

Gates::Gates(Arena& arena, const LandmarkProblem& problem, bool backward, int max_panels)
    : problem_(problem),
      unit_(static_cast<Real>(logit_unit(problem))),
      prepass_(arena, problem, backward, max_panels),
      gates_(arena.panel(kBlock)) {}

void Gates::start(const Run& run) {
  run_ = run;
  list_ = problem_.blocks(run.panels[0].head_group.b);
  prepassed_ = -1;
}

void Gates::enter(Span slots) {
  const int32_t first = list_.block_of(slots.begin);
  segment_count_ = 0;
  for (int32_t block = first; block <= list_.closed; ++block) {
    if (list_.tokens(block).begin >= slots.end) break;
    segments_[segment_count_++] = list_.tokens(block);
  }
  const Span whole = with_landmark(list_, first);
  is_long_ = whole.end - whole.begin > kBlock;
  if (is_long_ && prepassed_ != first) {
    prepass_.take(run_, segments_[0]);
    prepassed_ = first;
  }
}

void Gates::screen(const ScoreTile& score_tile, Tile logits) {
  for (int i = 0; i < segment_count_; ++i) {
    const int32_t landmark = segments_[i].end;
    if (!score_tile.slots.holds(landmark)) break;
    Real* row = logits[landmark - score_tile.slots.begin];
    for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
      store(gates_[i] + lane, load(row + lane));
      store(row + lane, splat(-kInfinity));
    }
  }
}

AG_INLINE Gates::Inner Gates::begin_block(int panel, int segment, int lane, Tile column,
                                          int count) const {
  const Ints past = load<Ints>(run_.panels[panel].near_end + lane) > Int{segments_[segment].end};
  const Vec highest = column_maximum(column, count);
  if (!is_long_) return {past, past ? load(gates_[segment] + lane) : highest, origin_at(highest)};
  const Totals& totals = prepass_[panel];
  return {past, past ? load(totals.gate + lane) : highest,
          origin_at(past ? load(totals.softmax.row_max + lane) : highest)};
}

void Gates::update(int panel, const ScoreTile& score_tile, Tile logits, Softmax& softmax) {
  const Exponential exp(unit_);
  struct Pending {
    Span rows;
    Vec gate;
    Vec norm;
    Vec sum;
  };
  Pending blocks[kBlock / 2 + 1];
  for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
    const Tile column = logits.from(0, lane);
    const Vec before = load(softmax.row_max + lane);
    Vec row_max = before;
    int count = 0;
    for (int i = 0; i < segment_count_; ++i) {
      const int32_t landmark = segments_[i].end;
      if (score_tile.slots.holds(landmark)) store(column[landmark - score_tile.slots.begin], Vec{});
      const Span rows = rows_of(score_tile, segments_[i]);
      if (rows.empty()) continue;
      const Tile tokens = column.from(rows.begin);
      const Inner inner = begin_block(panel, i, lane, tokens, rows.end - rows.begin);
      const Vec sum = exponentiate(tokens, rows.end - rows.begin, inner.origin, exp);
      const Vec whole = is_long_ ? load(prepass_[panel].softmax.sum + lane) : sum;
      blocks[count++] = {rows, inner.gate, inner.past ? inverse_or_zero(whole) : splat(1), sum};
      row_max = maximum(row_max, inner.gate);
    }

    const Vec origin = origin_at(row_max);
    const Vec keep = exp(before - origin);
    Vec total = load(softmax.sum + lane) * keep;
    for (int i = 0; i < count; ++i) {
      const Span rows = blocks[i].rows;
      const Vec factor = exp(blocks[i].gate - origin) * blocks[i].norm;
      total = fma(factor, blocks[i].sum, total);
#pragma GCC unroll 4
      for (int key = rows.begin; key < rows.end; ++key)
        store(column[key], load(column[key]) * factor);
    }
    store(softmax.row_max + lane, row_max);
    store(softmax.keep + lane, keep);
    store(softmax.sum + lane, total);
  }
}

// With dp the gradient of a probability p, a past block has a mean of dp under its inner softmax.
// The logit of its token gets p (dp - mean), and that of its landmark (its weight) (mean - delta).
// In the own block, delta takes the place of the mean.
void Gates::differentiate(int panel, const ScoreTile& score_tile, const RowTerms& terms,
                          Tile logits, Tile gradient) {
  const Exponential exp(unit_);
  for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
    const Tile weights = logits.from(0, lane);
    const Tile slopes = gradient.from(0, lane);
    const Vec delta = load(terms.delta + lane);
    for (int i = 0; i < segment_count_; ++i) {
      const Span rows = rows_of(score_tile, segments_[i]);
      const int count = rows.end - rows.begin;
      const Tile tokens = weights.from(rows.begin);
      const Inner inner = begin_block(panel, i, lane, tokens, count);
      Vec sum = exponentiate(tokens, count, inner.origin, exp);
      Vec dot = {};
      if (is_long_) {
        sum = load(prepass_[panel].softmax.sum + lane);
        dot = load(prepass_[panel].dot + lane);
      } else {
        dot = weighted_sum(tokens, slopes.from(rows.begin), count);
      }
      const Vec share = exp(inner.gate - load(terms.row_max + lane)) * load(terms.inverse + lane);
      const Vec norm = inner.past ? inverse_or_zero(sum) : splat(1);
      const Vec mean = inner.past ? dot * norm : delta;
      const Vec factor = share * norm;
#pragma GCC unroll 4
      for (int key = rows.begin; key < rows.end; ++key) {
        const Vec e = load(weights[key]);
        const Vec p = e * factor;
        store(weights[key], e == 0 ? Vec{} : p);
        store(slopes[key], e == 0 ? Vec{} : p * (load(slopes[key]) - mean));
      }
      if (!score_tile.slots.holds(segments_[i].end)) break;
      const int landmark = segments_[i].end - score_tile.slots.begin;
      store(weights[landmark], Vec{});
      store(slopes[landmark], (inner.past & (sum != 0)) ? share * (mean - delta) : Vec{});
    }
  }
}

}  // namespace attention_grid::cpu::AG_TARGET
