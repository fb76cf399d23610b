#include "backend/cpu/landmark/prepass.h"

namespace attention_grid::cpu::AG_TARGET {

BlockPrepass::BlockPrepass(Arena& arena, const Problem& problem, bool backward, int max_panels)
    : problem_(problem),
      totals_(arena.take<Totals>(max_panels)),
      logits_(arena, problem),
      k_(arena.tile(kBlock, problem.head_dim)),
      v_(arena.tile(backward ? kBlock : 0, problem.value_dim)),
      scores_(arena.panel(kBlock)),
      gradient_(arena.panel(backward ? kBlock : 0)) {}

void BlockPrepass::take(const Run& run, Span tokens) {
  const Panel& last = run.panels[run.count - 1];
  for (int i = 0; i < run.count; ++i) {
    totals_[i].softmax.reset();
    fill(totals_[i].gate, kPanel, -kInfinity);
    fill(totals_[i].dot, kPanel, 0);
  }
  if (last.reach.near.end <= tokens.end) return;
  for (int32_t begin = tokens.begin; begin <= tokens.end; begin += kBlock) {
    Span part;
    keys_.assign(problem_, {begin, lesser(begin + kBlock, tokens.end + 1)}, &last, 1, &part);
    load_rows(keys_.rows_of(problem_.kv.k, last.head_group, problem_.head_dim), k_);
    pair_columns(k_, k_, keys_.count(), problem_.head_dim);
    if (run.upstream.data != nullptr) {
      load_rows(keys_.rows_of(problem_.kv.v, last.head_group, problem_.value_dim), v_);
      pair_columns(v_, v_, keys_.count(), problem_.value_dim);
    }
    for (int i = 0; i < run.count; ++i) {
      if (run.panels[i].reach.near.end > tokens.end) meet(run, i, tokens);
    }
  }
}

void BlockPrepass::meet(const Run& run, int panel, Span tokens) {
  const auto of_panel = [panel](Tile columns, int width) {
    return columns.from(int64_t{panel} * round_up(width, kLanes));
  };
  Totals& totals = totals_[panel];
  const int lanes = run.panels[panel].lanes;
  multiply(by_rows(k_), of_panel(run.queries, problem_.head_dim), scores_,
           {keys_.count(), lanes, problem_.head_dim});
  logits_.apply({run.panels[panel], keys_, keys_.slots}, scores_);
  if (keys_.slots.holds(tokens.end)) {
    __builtin_memcpy(totals.gate, scores_[keys_.index(tokens.end)], lanes * sizeof(Real));
  }
  const ScoreTile m = {run.panels[panel], keys_, overlap(keys_.slots, tokens)};
  if (m.slots.empty()) return;
  totals.softmax.update(problem_, m, logits_.unit(), scores_);
  if (run.upstream.data == nullptr) return;

  multiply(by_rows(v_), of_panel(run.upstream, problem_.value_dim), gradient_,
           {m.count(), lanes, problem_.value_dim});
  for (int lane = 0; lane < lanes; lane += kLanes) {
    Vec dot = load(totals.dot + lane) * load(totals.softmax.keep + lane);
    for (int key = 0; key < m.count(); ++key) {
      dot = fma(load(scores_[key] + lane), load(gradient_[key] + lane), dot);
    }
    store(totals.dot + lane, dot);
  }
}

}  // namespace attention_grid::cpu::AG_TARGET
