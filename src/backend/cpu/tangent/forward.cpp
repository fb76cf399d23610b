// The tangent of the forward pass: five products for each score tile along one direction.
#include "backend/cpu/attention/entries.h"
#include "backend/cpu/attention/entry.h"
#include "backend/cpu/tangent/entry.h"
#include "backend/cpu/tangent/softmax.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// The most panels in a run.
constexpr int kMostPanels = 256 / kPanel;

class alignas(kCacheLine) ForwardTangent {
 public:
  ForwardTangent(Arena& arena, const TangentProblem& problem, const Strided& out,
                 const Strided& lse, int max_panels)
      : problem_(problem),
        out_(out),
        lse_(lse),
        softmax_(arena, problem, max_panels),
        sums_(arena, problem.value_dim, max_panels),
        totals_(arena.take<Lanes>(max_panels)),
        second_(arena.panel(problem.order == 2 ? kBlock : 0)),
        dense_rows_(arena.tile(problem.dense ? kPanel : 0, kBlock)) {}

  void run(const HeadGroup& head_group, int64_t first_member) {
    [[maybe_unused]] const FlushToZero flush;
    const Blocks blocks = softmax_.start(head_group, first_member, {0, problem_.plan.keys});
    sums_.clear(softmax_.count);
    for (int i = 0; i < softmax_.count; ++i) fill(totals_[i].values, kPanel, 0);
    for (int block = 0; block < blocks.count(); ++block) {
      if (!softmax_.enter(blocks[block])) continue;
      softmax_.for_each_tile(
          [this](int panel, const ScoreTile& score_tile) { meet(panel, score_tile); });
    }
    for (int i = 0; i < softmax_.count; ++i) {
      const Panel& panel = softmax_.panels[i];
      int64_t offsets[kPanel];
      panel.offsets(out_, offsets);
      add_rows(sums_.rows(i, panel), {out_, offsets, panel.count, problem_.value_dim});
      panel.offsets(lse_, offsets);
      add_rows({totals_[i].values, 1}, {lse_, offsets, panel.count, 1});
    }
  }

 private:
  void meet(int panel, const ScoreTile& score_tile) {
    Along* along = softmax_.along;
    const int order = problem_.order;
    const Tile terms = order == 1 ? along[0].change : find_second(panel, score_tile);
    for (int d = 0; d < order; ++d) along[d].v.mark_non_finite(score_tile, terms);
    weigh(score_tile, terms, totals_[panel].values);
    if (problem_.dense) {
      int64_t offsets[kPanel];
      transpose(terms, dense_rows_, score_tile.count(), score_tile.panel.lanes);
      return add_rows(dense_rows_, entries(score_tile, out_, offsets, score_tile.panel.count));
    }
    softmax_.drop(score_tile, terms);
    softmax_.v.add_to_queries(score_tile, terms, sums_[panel]);
    for (int d = 0; d < order; ++d) {
      if (!along[d].v) continue;
      const Tile weights = order == 1 ? softmax_.p : along[1 - d].change;
      if (order == 2) weigh(score_tile, weights, nullptr);
      softmax_.drop(score_tile, weights);
      along[d].v.add_to_queries(score_tile, weights, sums_[panel]);
    }
  }

  /// Multiplies a tile by the probabilities, and adds each query's sum to `totals`, if given.
  void weigh(const ScoreTile& score_tile, Tile tile, Real* totals) const {
    const Tile probabilities = softmax_.p;
    for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
      Vec total = {};
      for (int key = 0, end = score_tile.count(); key < end; ++key) {
        const Vec p = load(probabilities[key] + lane);
        const Vec term = p == 0 ? p : p * load(tile[key] + lane);
        store(tile[key] + lane, term);
        total += term;
      }
      if (totals != nullptr) store(totals + lane, load(totals + lane) + total);
    }
  }

  /// The product of the two changes, plus the second derivative of the logit.
  Tile find_second(int panel, const ScoreTile& score_tile) {
    const Along& a = softmax_.along[0];
    const Along& b = softmax_.along[1];
    const Tile w = second_;
    if (!b.k.dot(a.q, panel, score_tile, w, a.k.dot(b.q, panel, score_tile, w)))
      clear(score_tile, w);
    const auto scale = static_cast<Real>(problem_.mods.scale);
    const bool bends = problem_.mods.saves();
    score_tile.for_each([&, bend = softmax_.bend](int key, int lane) {
      Vec x = load(w[key] + lane) * scale;
      if (bends) {
        x += load(bend[key] + lane) * load(a.product[key] + lane) * load(b.product[key] + lane);
      }
      store(w[key] + lane, x);
    });
    softmax_.chain(score_tile, w);
    score_tile.for_each([&](int key, int lane) {
      store(w[key] + lane,
            fma(load(a.change[key] + lane), load(b.change[key] + lane), load(w[key] + lane)));
    });
    return w;
  }

  const TangentProblem& problem_;
  const Strided& out_;
  const Strided& lse_;
  SoftmaxTangents softmax_;
  QuerySums sums_;
  Lanes* totals_;
  Tile second_;
  Tile dense_rows_;
};

}  // namespace

// A query's sums do not depend on the size of its run, which may thus suit the threads.
void add_tangent_terms(const TangentProblem& problem, const Strided& out, const Strided& lse,
                       Call& call) {
  const HeadGroups head_groups(problem);
  const double cost = 2.5 * problem.order * forward_cost(problem);
  const auto all_panels = ceil_div<int64_t>(head_groups.members, kPanel);
  const int workers = call.workers_for(head_groups.count * all_panels, cost);
  const int64_t wanted = greater(ceil_div<int64_t>(all_panels, kMostPanels),
                                 ceil_div(int64_t{4} * (workers - 1), head_groups.count));
  const auto panels = static_cast<int>(ceil_div(all_panels, wanted));
  const auto runs = ceil_div<int64_t>(all_panels, panels);
  auto* team = make_workers<ForwardTangent>(call, workers, problem, out, lse, panels);
  for_each_in_batches(call, workers, head_groups.count * runs, cost, [&](int worker, int64_t task) {
    team[worker].run(head_groups[task / runs], (runs - 1 - task % runs) * panels * kPanel);
  });
}

}  // namespace attention_grid::cpu::AG_TARGET
