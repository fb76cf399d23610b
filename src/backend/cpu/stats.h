// What the CPU kernels keep in `stats`: each row's largest logit, and the sum of its exponentials
// relative to that, sinks included. A row that sees nothing has -inf and 0.
#pragma once

#include "problem/attention/problem.h"

namespace attention_grid::cpu {

AG_INLINE bool only_scales(const Problem& p) {
  return !p.bias && !p.relative_bias && !p.slopes && !p.sinks && p.softcap == 0;
}

/// What the kernels' logits are multiplied by to give natural ones. When the scale is the only
/// change to the products, it is left to the exponential, where it costs nothing.
AG_INLINE double logit_unit(const Problem& p) {
  return only_scales(p) && p.scale > 1e-9 && p.scale < 1e9 ? p.scale : 1;
}

}  // namespace attention_grid::cpu
