// Attention over keys that arrive a set at a time, as they do around a ring of machines.
#pragma once

#include "attention_grid/attention.h"

namespace attention_grid {

/// Makes `running` the result over the keys that it holds and those of `inputs` together. With
/// `first` it holds none, and is overwritten.
///
/// Its `out` is in the accumulator dtype, so that rounding does not grow with the number of sets.
/// It needs `stats`; `lse` is optional. All calls for a row must have the same scale and softcap,
/// and leave out the same of the biases, slopes and sinks. Sinks count in each call, so all calls
/// but one pass -inf.
void attention_accumulate(const AttentionInputs& inputs, const AttentionOutputs& running,
                          bool first, const Context& context = {});

/// Adds the share of one set of keys to `gradients`, or with `first` overwrites them. They are all
/// in the accumulator dtype. `outputs` holds the `stats` after the last set, and that `out` rounded
/// to q's dtype.
///
/// The gradient of the sinks comes from the one call that has them, and from that rounded `out`.
/// With `repeats_sinks`, every call passes the true sinks and adds its keys' share to their
/// gradient, which is free of that rounding. Exactly one call for a row is then `first`.
void attention_accumulate_backward(const AttentionInputs& inputs, const AttentionOutputs& outputs,
                                   const AttentionGradients& gradients, bool first,
                                   const Context& context = {}, bool repeats_sinks = false);

}  // namespace attention_grid
