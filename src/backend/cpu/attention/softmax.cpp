#include "backend/cpu/attention/softmax.h"

#include "backend/cpu/attention/columns.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

AG_INLINE bool may_be_rough(const Problem& problem) {
  return problem.may_quantize ||
         (size_of(problem.q.dtype) == 2 && size_of(problem.kv.v.dtype) == 2);
}

/// Updates one vector of lanes. `across(x, combine)` joins the lanes that belong to one query.
AG_INLINE void update_lanes(Softmax& softmax, int lane, Tile column, int count,
                            const Exponential& exp, bool rough, const auto& across) {
  const Vec before = load(softmax.row_max + lane);
  const Vec after =
      across(column_maximum(column, count), [](Vec a, Vec b) { return maximum(a, b); });
  const Vec row_max = maximum(before, after);
  const Vec origin = origin_at(row_max);
  const Vec some = kSingle && rough ? exponentiate(column, count, origin,
                                                   [&exp](Vec x) { return exp.roughly(x); })
                                    : exponentiate(column, count, origin, exp);
  const Vec total = across(some, [](Vec a, Vec b) { return a + b; });
  const Vec keep = exp(before - origin);
  store(softmax.row_max + lane, row_max);
  store(softmax.keep + lane, keep);
  store(softmax.sum + lane, fma(load(softmax.sum + lane), keep, total));
}

/// Gives each lane the combination of all lanes that are a multiple of `period` away.
template <int Run = kLanes / 2>
AG_INLINE Vec fold(Vec x, int64_t period, const auto& combine) {
  if (Run < period) return x;
  x = combine(alternate<Run, 0>(x, x), alternate<Run, 1>(x, x));
  if constexpr (Run > 1) return fold<Run / 2>(x, period, combine);
  return x;
}

}  // namespace

void Softmax::update_packed(const Problem& problem, Real unit, Tile scores, int keys) {
  const int64_t period = scores.stride;
  // Each query's maximum goes to all of its lanes.
  store(row_max, fold(first_lanes(period) ? load(row_max) : Vec{}, period, [](Vec a, Vec b) {
          return bit_cast<Vec>(bit_cast<Ints>(a) | bit_cast<Ints>(b));
        }));
  fill(scores[keys], kLanes, -kInfinity);
  update_lanes(*this, 0, {scores.data, kLanes}, ceil_div(static_cast<int>(keys * period), kLanes),
               Exponential(unit), may_be_rough(problem),
               [period](Vec x, const auto& combine) { return fold(x, period, combine); });
}

void Softmax::update(const Problem& problem, const ScoreTile& score_tile, Real unit, Tile scores) {
  const Exponential exp(unit);
  for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
    update_lanes(*this, lane, scores.from(0, lane), score_tile.count(), exp, may_be_rough(problem),
                 [](Vec x, const auto&) { return x; });
  }
  if (problem.dropout > 0) {
    score_tile.for_each(
        [&score_tile, scores, dropout = dropout_of(problem, score_tile.panel.head_group)](
            int key, int lane) {
          store(scores[key] + lane,
                score_tile.kept(dropout, key, lane) ? load(scores[key] + lane) : Vec{});
        });
  }
}

void Softmax::join(Softmax& other, Real unit) {
  const Exponential exp(unit);
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const Vec after = maximum(load(row_max + lane), load(other.row_max + lane));
    const Vec own = exp(load(row_max + lane) - origin_at(after));
    const Vec theirs = exp(load(other.row_max + lane) - origin_at(after));
    store(row_max + lane, after);
    store(keep + lane, own);
    store(other.keep + lane, theirs);
    store(sum + lane, fma(load(sum + lane), own, load(other.sum + lane) * theirs));
  }
}

void finish_rows(const Problem& problem, const Panel& panel, Real unit, const Softmax& softmax,
                 Tile values) {
  const auto gain = static_cast<Real>(Dropout::gain(problem.dropout));
  const int64_t b = panel.head_group.b;
  Real factors[kPanel];
  for (int lane = 0; lane < panel.count; ++lane) {
    const int32_t head = panel.head[lane];
    const int32_t row = panel.row[lane];
    Real row_max = softmax.row_max[lane];
    Real sum = softmax.sum[lane];
    Real keep = 1;
    const Real sink = problem.mods.sinks ? *problem.mods.sinks.at<Real>(0, head) : -kInfinity;
    if (sink != -kInfinity) {
      const Real highest = greater(row_max, sink);
      keep = scalar_exp(row_max - highest);
      sum = sum * keep + scalar_exp(sink - highest);
      row_max = highest;
    }
    factors[lane] = sum == 0 ? 0 : gain * keep / sum;
    if (problem.lse) *problem.lse.at<Real>(b, head, row) = row_max * unit + scalar_log(sum);
    if (problem.stats) {
      *problem.stats.at<Real>(b, head, row, 0) = row_max;
      *problem.stats.at<Real>(b, head, row, 1) = sum;
    }
  }
  int64_t offsets[kPanel];
  panel.offsets(problem.out, offsets);
  store_rows(values, {problem.out, offsets, panel.count, problem.value_dim}, factors);
}

}  // namespace attention_grid::cpu::AG_TARGET
