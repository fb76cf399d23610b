#include "backend/cpu/tangent/softmax.h"

#include "backend/cpu/simd/math.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

AG_INLINE Problem with_biases_of(const Direction& direction, Problem problem) {
  const int32_t radius = problem.mods.radius;
  problem.mods = {};
  problem.mods.bias = direction.bias;
  problem.mods.relative_bias = direction.relative_bias;
  problem.mods.radius = radius;
  return problem;
}

}  // namespace

void Lanes::load(const Panel& panel, const Strided& tensor, int column) {
  for (int lane = 0; lane < panel.lanes; ++lane) {
    values[lane] =
        tensor ? *tensor.at<Real>(panel.head_group.b, panel.head[lane], panel.row[lane], column)
               : 0;
  }
}

Real sink_weight(const Problem& p, int64_t b, int64_t head, int64_t row) {
  const Real sum = *p.stats.at<Real>(b, head, row, 1);
  if (!p.mods.sinks || sum == 0) return 0;
  return scalar_exp(*p.mods.sinks.at<Real>(0, head) - *p.stats.at<Real>(b, head, row, 0)) / sum;
}

Real sink_change(const Direction& direction, int64_t b, int64_t head, int64_t row) {
  return (direction.sinks ? *direction.sinks.at<Real>(0, head) : 0) -
         (direction.lse ? *direction.lse.at<Real>(b, head, row) : 0);
}

Along::Along(Arena& arena, const Problem& problem, const Direction& direction, int max_panels)
    : q(arena, direction.q, problem.head_dim, max_panels),
      k(arena, problem, direction.k, problem.head_dim),
      v(arena, problem, direction.v, problem.value_dim),
      lse(arena.take<Lanes>(max_panels)),
      biased(with_biases_of(direction, problem)),
      biases(arena, biased),
      product(arena.panel(problem.mods.saves() ? kBlock : 0)),
      change(arena.panel(kBlock)) {}

SoftmaxTangents::SoftmaxTangents(Arena& arena, const TangentProblem& problem, int max_panels)
    : panels(arena.take<Panel>(max_panels)),
      logits(arena, problem),
      q(arena, problem.q, problem.head_dim, max_panels),
      k(arena, problem, problem.kv.k, problem.head_dim),
      v(arena, problem, problem.kv.v, problem.value_dim),
      along{{arena, problem, problem.along[0], max_panels},
            {arena, problem, problem.along[1], max_panels}},
      p(arena.panel(kBlock)),
      bend(arena.panel(problem.mods.saves() ? kBlock : 0)),
      problem_(problem),
      max_panels_(max_panels),
      parts_(arena.take<Span>(max_panels)),
      row_max_(arena.take<Lanes>(max_panels)),
      inverse_(arena.take<Lanes>(max_panels)) {}

Blocks SoftmaxTangents::start(const HeadGroup& head_group, int64_t first_member, Span slots) {
  count = assign_panels(problem_, head_group, first_member, max_panels_, panels);
  Reach reach = {};
  for (int i = 0; i < count; ++i) {
    const Panel& panel = panels[i];
    reach.include(panel.reach);
    row_max_[i].load(panel, problem_.stats, 0);
    inverse_[i].load(panel, problem_.stats, 1);
    for (int lane = 0; lane < panel.lanes; ++lane) {
      Real& entry = inverse_[i].values[lane];
      if (entry == 0) row_max_[i].values[lane] = 0;
      entry = lane < panel.count && entry != 0 ? 1 / entry : 0;
    }
    q.load(i, panel);
    for (int d = 0; d < problem_.order; ++d) {
      along[d].q.load(i, panel);
      along[d].lse[i].load(panel, problem_.along[d].lse);
    }
  }
  return Blocks(Reach{overlap(reach.near, slots), overlap(reach.fixed, slots)});
}

bool SoftmaxTangents::enter(Span block) {
  if (!keys.assign(problem_, block, panels, count, parts_)) return false;
  const HeadGroup& head_group = panels[0].head_group;
  k.load(keys, head_group);
  v.load(keys, head_group);
  for (int d = 0; d < problem_.order; ++d) {
    along[d].k.load(keys, head_group);
    along[d].v.load(keys, head_group);
  }
  return true;
}

void SoftmaxTangents::meet(int panel, const ScoreTile& score_tile) {
  if (!k.dot(q, panel, score_tile, p)) clear(score_tile, p);
  if (problem_.mods.saves()) {
    score_tile.for_each(
        [p = p, bend = bend, constants = problem_.mods.constants<Real>()](int key, int lane) {
          store(bend[key] + lane,
                curvature(constants, load(p[key] + lane), [](Vec x) { return tanh(x); }));
        });
  }
  logits.apply(score_tile, p);
  const Exponential exp(logits.unit());
  const Tile tile = p;
  for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
    const Vec row_max = row_max_[panel][lane];
    const Vec inverse = inverse_[panel][lane];
#pragma GCC unroll 2
    for (int key = 0, end = score_tile.count(); key < end; ++key) {
      const Vec logit = load(tile[key] + lane);
      const Vec probability = exp(logit - row_max) * inverse;
      store(tile[key] + lane, logit == -kInfinity ? Vec{} : probability);
    }
  }
  for (int d = 0; d < problem_.order; ++d) find_change(panel, score_tile, along[d]);
}

void SoftmaxTangents::find_change(int panel, const ScoreTile& score_tile, Along& direction) {
  const Tile change = direction.change;
  const bool some = k.dot(direction.q, panel, score_tile, change);
  if (!direction.k.dot(q, panel, score_tile, change, some)) clear(score_tile, change);
  const auto rescale = [&score_tile, change](Real factor, const Lanes* less) {
    for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
      const Vec shift = less == nullptr ? Vec{} : -(*less)[lane];
      for (int key = 0, end = score_tile.count(); key < end; ++key) {
        store(change[key] + lane, fma(load(change[key] + lane), splat(factor), shift));
      }
    }
  };
  const auto scale = static_cast<Real>(problem_.mods.scale);
  const bool has_biases = !direction.biased.mods.only_scales();
  if (!has_biases && !problem_.mods.saves()) return rescale(scale, direction.lse + panel);
  rescale(scale, nullptr);
  if (problem_.mods.saves())
    copy_rows(change, direction.product, score_tile.count(), score_tile.panel.lanes);
  chain(score_tile, change);
  if (has_biases) direction.biases.apply(score_tile, change);
  rescale(1, direction.lse + panel);
}

void SoftmaxTangents::drop(const ScoreTile& score_tile, Tile tile) const {
  if (problem_.dropout == 0) return;
  const auto gain = static_cast<Real>(Dropout::gain(problem_.dropout));
  score_tile.for_each(
      [&score_tile, tile, gain, dropout = dropout_of(problem_, score_tile.panel.head_group)](
          int key, int lane) {
        store(tile[key] + lane,
              score_tile.kept(dropout, key, lane) ? load(tile[key] + lane) * gain : Vec{});
      });
}

}  // namespace attention_grid::cpu::AG_TARGET
