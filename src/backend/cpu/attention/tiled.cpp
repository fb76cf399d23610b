#include "backend/cpu/attention/tiled.h"

#include "backend/cpu/attention/stored.h"
#include "backend/cpu/tile/pairs.h"

namespace attention_grid::cpu::AG_TARGET {

Tiled::Tiled(Arena& arena, const Problem& problem, int max_panels)
    : problem_(problem),
      head_dim_(round_up(problem.head_dim, kLanes)),
      value_dim_(round_up(problem.value_dim, kLanes)),
      queries_(arena.panel(int64_t{max_panels} * head_dim_)),
      sums_(arena.panel(int64_t{max_panels} * value_dim_)),
      k_(arena.tile(lesser(kBlock, problem.plan.keys), head_dim_)),
      v_(arena.tile(lesser(kBlock, problem.plan.keys), value_dim_)),
      scores_(arena.panel(kBlock)),
      rows_(arena.tile(kPanel, greater(head_dim_, value_dim_))),
      deferred_(arena.take<Span>(max_panels)) {}

void Tiled::start(const Panel* panels, int count) {
  for (int i = 0; i < count; ++i) {
    const int lanes = panels[i].lanes;
    int64_t offsets[kPanel];
    panels[i].offsets(problem_.q, offsets);
    load_column_pairs({problem_.q, offsets, lanes, problem_.head_dim}, rows_);
    transpose(rows_, queries_of(i), lanes, head_dim_ / kPair);
    deferred_[i] = {};
  }
  panels_ = count;
  if (!defers_) clear_sums();
  if (rule_ != nullptr) rule_->start({panels, count, queries_, {}});
}

void Tiled::clear_sums() const { fill(sums_.data, int64_t{panels_} * value_dim_ * kPanel, 0); }

void Tiled::load_block(Keys& keys, const HeadGroup& head_group) {
  if (rule_ != nullptr) rule_->enter(keys.slots);
  const Rows k = keys.rows_of(problem_.kv.k, head_group, problem_.head_dim);
  if (!copy_column_pairs(k, k_)) {
    load_keys(k, k_);
    pair_columns(k_, k_, keys.count(), head_dim_);
  }
  const Rows v = keys.rows_of(problem_.kv.v, head_group, problem_.value_dim);
  non_finite_ = false;
  if (!copy_row_pairs(v, v_)) {
    non_finite_ = !load_values(v, v_);
    if (non_finite_) clear_non_finite(v_, keys.count(), value_dim_);
    pair_rows(v_, v_, keys.count(), value_dim_);
  }
  if (defers_ && (non_finite_ || keys.count() > value_dim_ * kPair)) {
    defers_ = false;
    clear_sums();
  }
}

void Tiled::meet(int panel, const ScoreTile& score_tile, Logits& logits, Softmax& softmax) {
  const int lanes = score_tile.panel.lanes;
  const Tile scores = defers_ && kPair == 1 ? sums_of(panel) : scores_;
  multiply(by_rows(k_.from(score_tile.first())), queries_of(panel), scores,
           {score_tile.count(), lanes, problem_.head_dim, score_tile.ahead});
  logits.apply(score_tile, scores);
  if (rule_ != nullptr) rule_->screen(score_tile, scores);
  if (non_finite_) add_non_finite_values(score_tile, scores, sums_of(panel));
  if (rule_ != nullptr) {
    rule_->update(panel, score_tile, scores, softmax);
  } else {
    softmax.update(problem_, score_tile, logits.unit(), scores);
  }
  if (defers_) {
    deferred_[panel] = {score_tile.first(), score_tile.first() + score_tile.count()};
    ahead_ = score_tile.ahead;
    pair_rows(scores, sums_of(panel), score_tile.count(), lanes);
    return;
  }
  multiply_add(by_columns(v_.from(score_tile.first() / kPair)),
               pair_rows(scores, scores, score_tile.count(), lanes), sums_of(panel),
               {problem_.value_dim, lanes, score_tile.count(), score_tile.ahead}, softmax.keep);
}

// In the product, a weight of 0 would not keep a NaN from the queries that its key is hidden from.
// So such values are cleared from the block, and given here to the queries that do see them.
void Tiled::add_non_finite_values(const ScoreTile& score_tile, Tile logits, Tile sums) {
  for (int key = 0; key < score_tile.count(); ++key) {
    load_values(
        {problem_.kv.v, score_tile.keys.offsets + score_tile.first() + key, 1, problem_.value_dim},
        rows_);
    for (int c = 0; c < problem_.value_dim; ++c) {
      if (__builtin_isfinite(rows_[0][c]) != 0) continue;
      for (int lane = 0; lane < score_tile.panel.lanes; lane += kLanes) {
        const Vec sum = load(sums[c] + lane);
        store(sums[c] + lane, load(logits[key] + lane) == -kInfinity ? sum : sum + rows_[0][c]);
      }
    }
  }
}

Tile Tiled::values(int panel, int queries) {
  if (defers_) {
    const Span keys = deferred_[panel];
    multiply(by_columns(sums_of(panel)), v_.from(keys.begin / kPair), rows_,
             {queries, problem_.value_dim, keys.end - keys.begin, ahead_});
  } else {
    transpose(sums_of(panel), rows_, value_dim_, queries);
  }
  return rows_;
}

}  // namespace attention_grid::cpu::AG_TARGET
