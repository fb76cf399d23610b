// The differentiable choice of tokens that CoLT5 makes.
#pragma once

#include <cstdint>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// The weight of token i is exp(min(score_i + a, 0) / epsilon), with the one number a for which the
/// weights add up to k, or to the number of tokens if that is less. A token that is masked, or
/// whose score is -inf, does not count. Weights have the dtype of the scores.
struct SoftTopK {
  View scores;  ///< [B, N].
  View mask;    ///< Optional boolean [B, N]; true counts.
  double k = 1;
  double epsilon = 1;
};

/// Writes the weights [B, N].
void soft_top_k(const SoftTopK& inputs, const View& weights, const Context& context = {});

void soft_top_k_backward(const SoftTopK& inputs, const View& weights_gradient,
                         const View& scores_gradient, const Context& context = {});

/// Chooses the `take` >= k tokens of the highest scores, ties going to the lower index.
///
/// With `run` = 0 there is one choice (R = 1), among all tokens. Otherwise each sequence is cut
/// into runs of that many positions from its first unmasked token on, and each run chooses among
/// the tokens before it, in time linear in N. The results then cover the runs of the last `queries`
/// tokens: R = (queries + run - 2) / run + 1.
struct Router {
  SoftTopK weighing;
  std::int64_t take = 1;
  std::int64_t run = 0;
  std::int64_t queries = 0;
};

struct Routes {
  View weights;  ///< [B, R, take]; 0 where there are too few tokens.
  View indices;  ///< i64 [B, R, take], best first; -1 where there are too few.
  View runs;     ///< i64 [B, queries]: which of the R choices each of those tokens has.
};

void route(const Router& router, const Routes& routes, const Context& context = {});

void route_backward(const Router& router, const View& weights_gradient, const View& scores_gradient,
                    const Context& context = {});

}  // namespace attention_grid
