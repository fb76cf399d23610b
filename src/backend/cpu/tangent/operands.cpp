#include "backend/cpu/tangent/operands.h"

namespace attention_grid::cpu::AG_TARGET {

QueryRows::QueryRows(Arena& arena, const Strided& tensor, int width, int max_panels)
    : tensor_(tensor),
      width_(tensor ? width : 0),
      rows_(arena.tile(width_ > 0 ? int64_t{max_panels} * kPanel : 0, width_)),
      columns_(arena.panel(int64_t{max_panels} * round_up(width_, kLanes))),
      paired_rows_(arena.tile(kPair == 2 ? kPanel : 0, width_)),
      paired_weights_(arena.panel(kPair == 2 && width_ > 0 ? kBlock : 0)) {}

void QueryRows::load(int index, const Panel& panel, const Real* inverse) {
  if (width_ == 0) return;
  const Tile rows = rows_.from(int64_t{index} * kPanel);
  int64_t offsets[kPanel];
  panel.offsets(tensor_, offsets);
  const bool finite = load_rows({tensor_, offsets, panel.lanes, width_}, rows);
  for (int lane = 0; lane < panel.lanes && inverse != nullptr; ++lane) {
    if (inverse[lane] == 0) fill(rows[lane], width_, 0);
  }
  transpose(pair_columns(rows, paired_rows_, panel.lanes, width_), columns(index), panel.lanes,
            ceil_div(width_, kPair));
  if (!finite && inverse == nullptr) clear_non_finite(rows, panel.lanes, width_);
  pair_rows(rows, rows, panel.lanes, width_);
}

void QueryRows::add_to_keys(int panel, const ScoreTile& score_tile, Tile weights, Tile sums) const {
  if (width_ == 0) return;
  multiply_add(
      by_rows(pair_columns(weights, paired_weights_, score_tile.count(), score_tile.panel.count)),
      rows_.from(int64_t{panel} * kPanel), sums.from(score_tile.first()),
      {score_tile.count(), width_, score_tile.panel.count});
}

KeyRows::KeyRows(Arena& arena, const Problem& problem, const Strided& tensor, int width)
    : tensor_(tensor),
      width_(tensor ? width : 0),
      finite_(arena.tile(width_ > 0 ? lesser(kBlock, problem.plan.keys) : 0, width_)),
      spare_(arena.tile(width_ > 0 ? lesser(kBlock, problem.plan.keys) : 0, width_)),
      paired_weights_(arena.panel(kPair == 2 && width_ > 0 ? kBlock : 0)) {}

void KeyRows::load(Keys& keys, const HeadGroup& head_group) {
  if (width_ == 0) return;
  const int count = keys.count();
  all_finite_ = load_rows(keys.rows_of(tensor_, head_group, width_), finite_);
  if (!all_finite_) copy_rows(finite_, spare_, count, width_);
  for_dots_ = pair_columns(all_finite_ ? finite_ : spare_, spare_, count, width_);
  for (int key = 0; key < count && !all_finite_; ++key) {
    is_finite_[key] = !clear_non_finite(finite_.from(key), 1, width_);
  }
  pair_rows(finite_, finite_, count, width_);
}

bool KeyRows::dot(const QueryRows& queries, int panel, const ScoreTile& score_tile, Tile scores,
                  bool adds) const {
  if (width_ == 0 || !queries) return adds;
  const Broadcast keys = by_rows(for_dots_.from(score_tile.first()));
  const Extent extent = {score_tile.count(), score_tile.panel.lanes, width_};
  adds ? multiply_add(keys, queries.columns(panel), scores, extent)
       : multiply(keys, queries.columns(panel), scores, extent);
  return true;
}

void KeyRows::add_to_queries(const ScoreTile& score_tile, Tile weights, Tile sums) const {
  if (width_ == 0) return;
  multiply_add(by_columns(finite_.from(score_tile.first() / kPair)),
               pair_rows(weights, paired_weights_, score_tile.count(), score_tile.panel.lanes),
               sums, {width_, score_tile.panel.lanes, score_tile.count()});
}

void KeyRows::mark_non_finite(const ScoreTile& score_tile, Tile scores) const {
  for (int key = 0; key < score_tile.count() && !all_finite_; ++key) {
    if (!is_finite_[score_tile.first() + key]) fill(scores[key], kPanel, __builtin_nanf(""));
  }
}

QuerySums::QuerySums(Arena& arena, int width, int max_panels)
    : width_(width),
      columns_(arena.panel(int64_t{max_panels} * round_up(width, kLanes))),
      rows_(arena.tile(kPanel, width)) {}

void QuerySums::clear(int panels) const {
  fill(columns_.data, int64_t{panels} * round_up(width_, kLanes) * kPanel, 0);
}

Tile QuerySums::rows(int index, const Panel& panel) const {
  transpose((*this)[index], rows_, width_, panel.lanes);
  return rows_;
}

}  // namespace attention_grid::cpu::AG_TARGET
