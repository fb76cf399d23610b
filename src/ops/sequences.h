// The checks of `key_mask` and `offsets`, for the ops that run along sequences.
#pragma once

#include "core/check.h"
#include "problem/linear/sequences.h"

namespace attention_grid {

/// `batch` and `length` are those of the tensor `name`.
Sequences check_sequences(const char* name, int64_t batch, int64_t length, const View& key_mask,
                          const View& offsets, const Checker& check);

}  // namespace attention_grid
