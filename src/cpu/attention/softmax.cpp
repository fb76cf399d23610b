#include "cpu/attention/softmax.h"

#include "cpu/simd/math.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// What exponentials are taken relative to. A row that has seen nothing must not give inf - inf.
AG_INLINE Vec origin_at(Vec top) { return top == -kInfinity ? Vec{} : top; }

AG_INLINE Vec column_maximum(Tile scores, int count, Vec start) {
  constexpr int kChains = 4;
  Vec tops[kChains] = {start, start, start, start};
  int key = 0;
  for (; key + kChains <= count; key += kChains) {
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) tops[i] = maximum(tops[i], load(scores[key + i]));
  }
  for (; key < count; ++key) tops[0] = maximum(tops[0], load(scores[key]));
  return maximum(maximum(tops[0], tops[1]), maximum(tops[2], tops[3]));
}

}  // namespace

void Softmax::update(const Problem& problem, const Meeting& m, Real unit, Tile scores) {
  const Exponential exp(unit);
  const int count = m.count();
  for (int lane = 0; lane < m.panel.lanes; lane += kLanes) {
    const Tile column = scores.from(0, lane);
    const Vec before = load(top + lane);
    const Vec after = column_maximum(column, count, before);
    const Vec origin = origin_at(after);
    Vec total = {};
#pragma GCC unroll 4
    for (int key = 0; key < count; ++key) {
      const Vec e = exp(load(column[key]) - origin);
      total += e;
      store(column[key], e);
    }
    const Vec factor = exp(before - origin);
    store(top + lane, after);
    store(keep + lane, factor);
    store(sum + lane, fma(load(sum + lane), factor, total));
  }
  if (problem.dropout > 0) {
    m.for_each([&m, scores, dropout = dropout_of(problem, m.panel.stack)](int key, int lane) {
      store(scores[key] + lane, m.kept(dropout, key, lane) ? load(scores[key] + lane) : Vec{});
    });
  }
}

void Softmax::join(Softmax& other, Real unit) {
  const Exponential exp(unit);
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const Vec after = maximum(load(top + lane), load(other.top + lane));
    const Vec own = exp(load(top + lane) - origin_at(after));
    const Vec theirs = exp(load(other.top + lane) - origin_at(after));
    store(top + lane, after);
    store(keep + lane, own);
    store(other.keep + lane, theirs);
    store(sum + lane, fma(load(sum + lane), own, load(other.sum + lane) * theirs));
  }
}

void finish_rows(const Problem& problem, const Panel& panel, Real unit, const Softmax& softmax,
                 Tile values) {
  const auto gain = static_cast<Real>(Dropout::gain(problem.dropout));
  const int64_t b = panel.stack.b;
  Real factors[kPanel];
  for (int lane = 0; lane < panel.count; ++lane) {
    const int32_t head = panel.head[lane];
    const int32_t row = panel.row[lane];
    Real top = softmax.top[lane];
    Real sum = softmax.sum[lane];
    Real keep = 1;
    const Real sink = problem.sinks ? *problem.sinks.at<Real>(0, head) : -kInfinity;
    if (sink != -kInfinity) {
      const Real highest = greater(top, sink);
      keep = scalar_exp(top - highest);
      sum = sum * keep + scalar_exp(sink - highest);
      top = highest;
    }
    factors[lane] = sum == 0 ? 0 : gain * keep / sum;
    if (problem.lse) *problem.lse.at<Real>(b, head, row) = top * unit + scalar_log(sum);
    if (problem.stats) {
      *problem.stats.at<Real>(b, head, row, 0) = top;
      *problem.stats.at<Real>(b, head, row, 1) = sum;
    }
  }
  int64_t offsets[kPanel];
  panel.offsets(problem.out, offsets);
  store_rows(values, {problem.out, offsets, panel.count, problem.value_width}, factors);
}

}  // namespace attention_grid::cpu::AG_TARGET
