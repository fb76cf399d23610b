// Attention and its gradients in float64, row by row over the visible keys: the specification.
#pragma once

#include <vector>

#include "support/case.h"

namespace attention_grid::test {

/// A result in row-major order.
struct Expected {
  std::vector<double> values;

  /// For each run of `run` values, the sum of the squared sizes of the terms that were added up.
  /// Independent rounding errors grow with its root; where it is 0, nothing was added.
  std::vector<double> squares;
  std::size_t run = 1;
};

struct Reference {
  Expected out, lse;
  Expected q, k, v, bias, relative_bias, sinks;  ///< Gradients.
  double largest_logit = 0;                      ///< In magnitude, among the rows' maxima.
};

Reference compute_reference(const Instance& instance);

}  // namespace attention_grid::test
