// Carries the instruction set of a forward pass to its backward pass, inside `stats`.
//
// The backward pass computes the logits again and subtracts the saved maximum. Instruction sets
// round products differently, and at a logit of 1e6 the last bit changes a probability by a tenth.
//
// Column 1 of `stats` is a row's sum, which is never negative. Under the process's initial
// instruction set it is left as it is. Under another it gets a minus sign, and the set's number in
// its two lowest bits. Every row is tagged, so that any slice of the rows can stand alone.
#pragma once

#include "core/call.h"

namespace attention_grid {

/// Ends a forward pass. `stats` may be absent, here and in the next two.
void tag_isa(const Strided& stats, Extents extents, const Call& call);

/// Begins a backward pass: switches `call` to the instruction set that wrote `stats`, and returns
/// them without their tags, as a copy if need be.
Strided follow_isa(const Strided& stats, Extents extents, Call& call);

/// The same in place, for a forward pass that continues an earlier one.
void resume_isa(const Strided& stats, Extents extents, Call& call);

}  // namespace attention_grid
