#include "backend/cpu/attention/listed.h"

#include "backend/cpu/tile/pairs.h"

namespace attention_grid::cpu::AG_TARGET {

Listed::Listed(Arena& arena, const Problem& problem, int /*max_panels*/)
    : problem_(problem),
      queries_(arena.panel(problem.head_dim)),
      sums_(arena.tile(kPanel, problem.value_dim)),
      scores_(arena.panel(kBlock + ListProducts::kStrip)),
      rows_(arena.tile(kPanel, problem.head_dim)),
      products_(problem) {}

void Listed::start(const Panel* panels, int /*count*/) {
  const int lanes = panels[0].lanes;
  int64_t offsets[kPanel];
  panels[0].offsets(problem_.q, offsets);
  load_column_pairs({problem_.q, offsets, lanes, problem_.head_dim}, rows_);
  queries_.stride = scores_.stride = lanes;
  transpose(rows_, queries_, lanes, problem_.head_dim / kPair);
  fill(sums_.data, lanes * sums_.stride, 0);
}

void Listed::meet(int /*panel*/, const ScoreTile& score_tile, Logits& logits, Softmax& softmax) {
  products_.find_rows(score_tile);
  products_.dot(ListProducts::kKeys, queries_, scores_);
  logits.apply(score_tile, scores_);
  softmax.update(problem_, score_tile, logits.unit(), scores_);
  for (int head = 0; head < score_tile.panel.count && score_tile.slots.begin > 0; ++head) {
    mix_rows(sums_[head], softmax.keep[head], sums_[head], 0, kZeros[0], problem_.value_dim);
  }
  products_.weigh(ListProducts::kValues,
                  pair_rows(scores_, scores_, score_tile.count(), score_tile.panel.lanes), sums_);
}

}  // namespace attention_grid::cpu::AG_TARGET
