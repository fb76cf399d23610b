// What the CPU kernels keep in `stats`: each row's largest logit, and the sum of its exponentials
// relative to that, sinks included. A row that sees nothing has -inf and 0.
#pragma once

#include "problem/attention/problem.h"

namespace attention_grid::cpu {

/// When the scale is the only change to the products, it is left to the exponential, where it costs
/// nothing.
AG_INLINE bool leaves_scale(const ScoreMods& mods) {
  return mods.only_scales() && !mods.sinks && mods.scale > 1e-9 && mods.scale < 1e9;
}

/// What the kernels' logits are multiplied by to give natural ones.
AG_INLINE double logit_unit(const Problem& p) { return leaves_scale(p.mods) ? p.mods.scale : 1; }

}  // namespace attention_grid::cpu
