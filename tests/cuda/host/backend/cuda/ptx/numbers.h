// The host version of src/backend/cuda/ptx/numbers.h.
#pragma once

#include "backend/cuda/ptx/thread.h"
#include "core/reals.h"

namespace attention_grid::cuda::ptx {

template <DType kType>
uint32_t pack(float low, float high) {
  if constexpr (kType == DType::bf16)
    return uint32_t{bf16_of_float(high)} << 16 | bf16_of_float(low);
  return uint32_t{f16_of_float(high)} << 16 | f16_of_float(low);
}

template <DType kType>
float widen(uint16_t bits) {
  return kType == DType::bf16 ? float_of_bits(uint32_t{bits} << 16) : float_of_f16(bits);
}

inline float flushed(float x) { return std::fabs(x) < 0x1p-126F ? 0 : x; }
inline float exp2(float x) { return flushed(std::exp2(x)); }
inline float reciprocal(float x) { return flushed(1 / flushed(x)); }

}  // namespace attention_grid::cuda::ptx
