// The vector types of a target, AG_VECTOR_BYTES wide.
#pragma once

#include <type_traits>

#include "core/portable.h"

namespace attention_grid::cpu::AG_TARGET {

using Real = AG_REAL;
inline constexpr bool kSingle = sizeof(Real) == 4;
inline constexpr DType kRealDType = kSingle ? DType::f32 : DType::f64;
using Int = std::conditional_t<kSingle, int32_t, int64_t>;

inline constexpr int kLanes = AG_VECTOR_BYTES / sizeof(Real);

using Vec = Real __attribute__((vector_size(AG_VECTOR_BYTES)));
using Ints = Int __attribute__((vector_size(AG_VECTOR_BYTES)));  ///< Also what comparisons give.
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using Shorts = int16_t __attribute__((vector_size(AG_VECTOR_BYTES)));

template <class To, class From>
AG_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace attention_grid::cpu::AG_TARGET
