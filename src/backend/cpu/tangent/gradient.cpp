#include "backend/cpu/tangent/gradient.h"

#include "backend/cpu/attention/entries.h"

namespace attention_grid::cpu::AG_TARGET {

GradientTangent::GradientTangent(Arena& arena, const TangentProblem& problem,
                                 const Gradients& gradients, int max_panels)
    : problem_(problem),
      gradients_(gradients),
      softmax_(arena, problem, max_panels),
      dout_(arena, gradients.out, problem.value_dim, max_panels),
      dq_(arena, problem.head_dim, max_panels),
      deltas_(arena.take<Lanes>(int64_t{2} * max_panels)),
      dk_(arena.tile(lesser(kBlock, problem.plan.keys), problem.head_dim)),
      dv_(arena.tile(lesser(kBlock, problem.plan.keys), problem.value_dim)),
      slopes_(arena.panel(kBlock)),
      slope_tangents_(arena.panel(kBlock)),
      dense_rows_(arena.tile(problem.dense ? kPanel : 0, kBlock)),
      bin_count_(gradients.relative_bias
                     ? HeadGroups(problem).fold * (2 * int64_t{problem.mods.radius} + 1)
                     : 0),
      bins_(gradients.relative_bias ? arena.take<Real>(bin_count_) : nullptr) {}

void GradientTangent::run(const HeadGroup& head_group, int64_t first_member, const KeySums& sums,
                          const OrderedReduction& reduction, const KvSplit& split) {
  [[maybe_unused]] const FlushToZero flush;
  const Blocks blocks = softmax_.start(head_group, first_member, split.slots);
  const Panel* panels = softmax_.panels;
  for (int i = 0; i < softmax_.count; ++i) {
    dout_.load(i, panels[i], softmax_.inverse(i));
    for (int c = 0; c < 2; ++c) deltas_[2 * i + c].load(panels[i], problem_.deltas, c);
  }
  dq_.clear(softmax_.count);
  fill(bins_, bin_count_, 0);

  const auto scale = static_cast<Real>(problem_.mods.scale);
  Keys& keys = softmax_.keys;
  for (int block = 0; block < blocks.count(); ++block) {
    const Span slots = blocks[block];
    if (!softmax_.enter(slots)) continue;
    fill(dk_.data, keys.count() * dk_.stride, 0);
    fill(dv_.data, keys.count() * dv_.stride, 0);
    reduction.wait(slots.end);
    reduction.pass(slots.begin);
    softmax_.for_each_tile(
        [&](int panel, const ScoreTile& score_tile) { meet(panel, score_tile, sums.bias); });
    add_rows(dk_, keys.rows_of(sums.k, head_group, problem_.head_dim), scale);
    add_rows(dv_, keys.rows_of(sums.v, head_group, problem_.value_dim));
    reduction.pass(slots.end);
  }
  Real scales[kPanel];
  fill(scales, kPanel, scale);
  for (int i = 0; i < softmax_.count; ++i) {
    int64_t offsets[kPanel];
    panels[i].offsets(split.q, offsets);
    store_rows(dq_.rows(i, panels[i]), {split.q, offsets, panels[i].count, problem_.head_dim},
               scales);
  }

  reduction.wait(OrderedReduction::kEnd);
  const int64_t first_bin =
      head_group.head % problem_.group() * (2 * int64_t{problem_.mods.radius} + 1);
  for (int64_t i = 0; i < bin_count_; ++i) sums.bins[first_bin + i] += bins_[i];
  const bool leads = split.slots.begin == 0 && gradients_.sink_share != SinkShare::later;
  for (int i = 0; i < softmax_.count && leads && sums.sinks != nullptr; ++i) {
    add_sinks(panels[i], sums.sinks);
  }
  reduction.pass(OrderedReduction::kEnd);
}

// A sink is a key whose value is 0.
void GradientTangent::add_sinks(const Panel& panel, Real* sums) const {
  const int64_t b = panel.head_group.b;
  for (int lane = 0; lane < panel.count; ++lane) {
    const int32_t head = panel.head[lane];
    const int32_t row = panel.row[lane];
    const Real weight = sink_weight(problem_, b, head, row);
    if (weight == 0) continue;
    const auto delta = [&](int column) { return *problem_.deltas.at<Real>(b, head, row, column); };
    sums[head % problem_.group()] -=
        weight * (sink_change(problem_.along[0], b, head, row) * delta(0) + delta(1));
  }
}

// Leaves the gradient of the probabilities in `slopes_`, and its tangent beside it.
void GradientTangent::find_upstream(int panel, const ScoreTile& score_tile) {
  if (problem_.dense) {
    int64_t offsets[kPanel];
    load_rows(entries(score_tile, gradients_.out, offsets, score_tile.panel.lanes), dense_rows_);
    transpose(dense_rows_, slopes_, score_tile.panel.lanes, score_tile.count());
  } else if (!softmax_.v.dot(dout_, panel, score_tile, slopes_)) {
    clear(score_tile, slopes_);
  }
  if (!softmax_.along[0].v.dot(dout_, panel, score_tile, slope_tangents_))
    clear(score_tile, slope_tangents_);
  softmax_.drop(score_tile, slopes_);
  softmax_.drop(score_tile, slope_tangents_);
}

void GradientTangent::meet(int panel, const ScoreTile& score_tile, const Strided& bias) {
  find_upstream(panel, score_tile);
  const Along& along = softmax_.along[0];
  const Tile probabilities = softmax_.p;
  const Tile change = along.change;
  const Tile slopes = slopes_;
  const Tile tangents = slope_tangents_;
  for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
    const Vec delta = deltas_[int64_t{2} * panel][lane];
    const Vec delta_tangent = deltas_[int64_t{2} * panel + 1][lane];
    for (int key = 0, end = score_tile.count(); key < end; ++key) {
      const Vec p = load(probabilities[key] + lane);
      const Vec c = load(change[key] + lane);
      const Vec slope = p * (load(slopes[key] + lane) - delta);
      const Vec tangent = fma(c, slope, p * (load(tangents[key] + lane) - delta_tangent));
      store(slopes[key] + lane, p == 0 ? p : slope);
      store(tangents[key] + lane, p == 0 ? p : tangent);
      store(change[key] + lane, p == 0 ? p : p * c);
    }
  }
  softmax_.drop(score_tile, change);
  dout_.add_to_keys(panel, score_tile, change, dv_);

  softmax_.logits.backward(score_tile, tangents, bias, bins_);
  if (problem_.mods.saves()) {
    softmax_.chain(score_tile, slopes);
    score_tile.for_each([=, bend = softmax_.bend, product = along.product](int key, int lane) {
      const Vec slope = load(slopes[key] + lane);
      const Vec bent = slope * load(bend[key] + lane) * load(product[key] + lane);
      store(tangents[key] + lane, load(tangents[key] + lane) + (slope == 0 ? slope : bent));
    });
  }
  softmax_.k.add_to_queries(score_tile, tangents, dq_[panel]);
  along.k.add_to_queries(score_tile, slopes, dq_[panel]);
  softmax_.q.add_to_keys(panel, score_tile, tangents, dk_);
  along.q.add_to_keys(panel, score_tile, slopes, dk_);
}

}  // namespace attention_grid::cpu::AG_TARGET
