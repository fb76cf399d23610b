// Conversions and special functions that are one instruction each.
#pragma once

#include "backend/cuda/ptx/thread.h"

namespace attention_grid::cuda::ptx {

/// Two values rounded to bf16 or f16, `low` in the lower half.
template <DType kType>
AG_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kType == DType::bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <DType kType>
AG_DEVICE float widen(uint16_t bits) {
  if constexpr (kType == DType::bf16) {
    return __uint_as_float(uint32_t{bits} << 16);
  } else {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
}

/// Within 2 units in the last place; results below 2^-126 become 0.
AG_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Within 1 unit in the last place.
AG_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace attention_grid::cuda::ptx
