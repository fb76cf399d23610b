// Keys and values in int8, for a cache. Bad arguments throw std::invalid_argument.
//
// attention() and paged_attention() take such rows as `k` and `v`. A row holds its own scale, so it
// can be copied, moved or dropped like any other, and depends on no other token.
#pragma once

#include <cstdint>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// The last size of int8 keys and values. Head dimensions are multiples of 8.
constexpr std::int64_t int8_key_width(std::int64_t head_dim) { return head_dim + head_dim / 8 + 4; }
constexpr std::int64_t int8_value_width(std::int64_t value_dim) { return value_dim + 4; }

struct KeysAndValues {
  View k;  ///< [B, Hkv, N, D], or in i8 [B, Hkv, N, int8_key_width(D)].
  View v;  ///< [B, Hkv, N, Dv], or in i8 [B, Hkv, N, int8_value_width(Dv)].
};

/// Rounds floats to i8. A row that is not finite in f32 becomes all NaN.
void quantize_kv(const KeysAndValues& floats, const KeysAndValues& int8,
                 const Context& context = {});

/// Writes the numbers that the i8 rows stand for, in any floating dtype.
void dequantize_kv(const KeysAndValues& int8, const KeysAndValues& floats,
                   const Context& context = {});

}  // namespace attention_grid
