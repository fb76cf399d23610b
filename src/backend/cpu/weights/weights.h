// The dense probabilities, and their gradient, as a rule for the engine.
#pragma once

#include "core/call.h"
#include "problem/attention/problem.h"

namespace attention_grid::cpu::AG_TARGET {

/// `problem` has no values and its final `stats`. The probabilities of its plan are added to its
/// `out`, which has a column for each key.
void add_weights(const Problem& problem, Call& call);

/// `out` holds the probabilities of all plans, and `gradients.out` their gradient.
void weights_backward(const Problem& problem, const Gradients& gradients, Call& call);

}  // namespace attention_grid::cpu::AG_TARGET
