// What the ops that take int8 keys and values share.
#pragma once

#include "core/check.h"
#include "problem/attention/problem.h"
#include "problem/quantize/format.h"

namespace attention_grid {

/// `width` if int8 rows can have so many channels.
int32_t int8_channels(const char* name, int64_t width, const Checker& check);

/// The format of the rows of `int8`, a tensor of four axes.
Int8Format int8_format(const char* name, const View& int8, bool has_factors, const Checker& check);

/// Replaces the problem's int8 keys and values, which lie in no pages, by copies in the dtype of q.
void widen_keys_and_values(Problem& problem, Call& call);

}  // namespace attention_grid
