// Lets a mechanism replace the softmax of a tile, and keep the engine's products and schedules.
#pragma once

#include "backend/cpu/attention/softmax.h"

namespace attention_grid::cpu::AG_TARGET {

/// What the backward pass knows of the queries of a panel.
struct RowTerms {
  alignas(64) Real row_max[kPanel];
  Real inverse[kPanel];
  Real delta[kPanel];  ///< The mean gradient of the probabilities, less the gradient of lse.
  Real sink[kPanel];   ///< What the weight of the row's sink is multiplied by in its gradient.
};

/// The panels that a worker takes through the keys together.
struct Run {
  const Panel* panels;
  int count;
  Tile queries;   ///< A query to a lane, panel after panel, with widths rounded up to vectors.
  Tile upstream;  ///< The gradient of out in the same form; null in the forward pass.
};

/// One worker's state. Dropout does not apply under a rule.
class TileRule {
 public:
  virtual void start(const Run& run) = 0;

  /// Precedes the score tiles with these keys.
  virtual void enter(Span slots) = 0;

  /// Sets to -inf the logits of the keys whose values are not to be read.
  virtual void screen(const ScoreTile& score_tile, Tile logits) = 0;

  /// Takes the place of Softmax::update().
  virtual void update(int panel, const ScoreTile& score_tile, Tile logits, Softmax& softmax) = 0;

  /// Turns logits into probabilities, and the gradient of the probabilities into that of the
  /// logits.
  virtual void differentiate(int panel, const ScoreTile& score_tile, const RowTerms& terms,
                             Tile logits, Tile gradient) = 0;

 protected:
  ~TileRule() = default;
};

/// What all workers share.
class Rule {
 public:
  virtual Blocks blocks(const HeadGroup& head_group, const Reach& reach) const = 0;

  /// Null when the arena only adds up sizes.
  virtual TileRule* for_worker(Arena& arena, int max_panels) const = 0;

 protected:
  ~Rule() = default;
};

void attention_under(const Rule& rule, const Problem& problem, Call& call);
void attention_backward_under(const Rule& rule, const Problem& problem, const Gradients& gradients,
                              Call& call);

}  // namespace attention_grid::cpu::AG_TARGET
