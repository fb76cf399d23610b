// The rotary embedding of one target.
#pragma once

#include "core/call.h"
#include "problem/rotary/rotation.h"

namespace attention_grid::cpu::AG_TARGET {

void rotate(const Rotation& rotation, Call& call);

}  // namespace attention_grid::cpu::AG_TARGET
