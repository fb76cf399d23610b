// The dense probabilities, and their gradient, as a rule for the engine.
#include "backend/backend.h"
#include "backend/cpu/attention/entries.h"
#include "backend/cpu/attention/rule.h"
#include "backend/cpu/simd/math.h"
#include "backend/cpu/stats.h"
#include "backend/cpu/weights/long_row.h"
#include "core/scratch.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// Moves tiles between the engine and `dense`: the probabilities, or their gradient.
class DenseTiles final : public TileRule {
 public:
  DenseTiles(Arena& arena, const Problem& problem, const Strided& dense, int max_panels)
      : problem_(problem),
        dense_(dense),
        terms_(arena.take<RowTerms>(max_panels)),
        rows_(arena.tile(kPanel, kBlock)),
        upstream_(arena.panel(kBlock)) {}

  void start(const Run& run) override {
    for (int i = 0; i < run.count; ++i) {
      const Panel& panel = run.panels[i];
      for (int lane = 0; lane < panel.lanes; ++lane) {
        const auto stat = [&](int column) {
          return *problem_.stats.at<Real>(panel.head_group.b, panel.head[lane], panel.row[lane],
                                          column);
        };
        terms_[i].row_max[lane] = stat(1) == 0 ? 0 : stat(0);
        terms_[i].inverse[lane] = lane < panel.count && stat(1) != 0 ? 1 / stat(1) : 0;
      }
    }
  }

  void enter(Span /*slots*/) override {}
  void screen(const ScoreTile& /*score_tile*/, Tile /*logits*/) override {}

  void update(int panel, const ScoreTile& score_tile, Tile logits, Softmax& /*softmax*/) override {
    to_probabilities(score_tile, terms_[panel], logits);
    int64_t offsets[kPanel];
    transpose(logits, rows_, score_tile.count(), score_tile.panel.lanes);
    add_rows(rows_, entries(score_tile, dense_, offsets, score_tile.panel.count));
  }

  void differentiate(int /*panel*/, const ScoreTile& score_tile, const RowTerms& terms, Tile logits,
                     Tile gradient) override {
    to_probabilities(score_tile, terms, logits);
    int64_t offsets[kPanel];
    load_rows(entries(score_tile, dense_, offsets, score_tile.panel.lanes), rows_);
    transpose(rows_, upstream_, score_tile.panel.lanes, score_tile.count());
    score_tile.for_each([&terms, logits, gradient, upstream = upstream_](int key, int lane) {
      const Vec p = load(logits[key] + lane);
      const Vec slope = p * (load(upstream[key] + lane) - load(terms.delta + lane));
      store(gradient[key] + lane, p == 0 ? p : slope);
    });
  }

 private:
  void to_probabilities(const ScoreTile& score_tile, const RowTerms& terms, Tile logits) const {
    score_tile.for_each(
        [&terms, logits, exp = Exponential(logit_unit(problem_))](int key, int lane) {
          const Vec logit = load(logits[key] + lane);
          const Vec p = exp(logit - load(terms.row_max + lane)) * load(terms.inverse + lane);
          store(logits[key] + lane, logit == -kInfinity ? Vec{} : p);
        });
  }

  const Problem& problem_;
  const Strided& dense_;
  RowTerms* terms_;
  Tile rows_;
  Tile upstream_;
};

class DenseRule final : public Rule {
 public:
  DenseRule(const Problem& problem, const Strided& dense) : problem_(problem), dense_(dense) {}

  Blocks blocks(const HeadGroup& /*head_group*/, const Reach& reach) const override {
    return Blocks(reach);
  }

  TileRule* for_worker(Arena& arena, int max_panels) const override {
    auto* place = arena.take<DenseTiles>(1);
    const DenseTiles tiles(arena, problem_, dense_, max_panels);
    return place == nullptr ? nullptr : ::new (place) DenseTiles(tiles);
  }

 private:
  const Problem& problem_;
  const Strided& dense_;
};

void add_weights(const Problem& problem, Call& call) {
  Problem without_stats = problem;
  without_stats.stats = {};
  attention_under(DenseRule(problem, problem.out), without_stats, call);
}

// A logit's gradient is its probability times the gradient of that, less the row's mean. The engine
// takes the mean as the negative gradient of the log-sum-exp, and so also serves the sinks.
void weights_backward(const Problem& problem, const Gradients& gradients, Call& call) {
  Extents rows = {problem.batch, problem.heads, problem.plan.queries};
  Gradients with_means = gradients;
  with_means.lse = allocate_tensor(kRealDType, rows, call);
  rows.columns = problem.plan.keys;
  for_each_long_row(rows, call, [&](const LongRow& row) {
    row.entry(with_means.lse) = -row.dot(problem.out, gradients.out);
  });
  attention_backward_under(DenseRule(problem, gradients.out), problem, with_means, call);
}

}  // namespace

template <>
WeightKernels kernels() {
  // Double precision takes the portable kernels, which follow the definition.
  if constexpr (kRealDType == DType::f64) return cpu::kernels<WeightKernels>();
  return {true, add_weights, weights_backward};
}

}  // namespace attention_grid::cpu::AG_TARGET
