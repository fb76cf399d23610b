// Single elements of a floating-point tensor whose dtype is known only at run time.
#pragma once

#include <cstring>

#include "core/portable.h"

namespace attention_grid {

AG_INLINE float float_of_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

AG_INLINE uint32_t bits_of_float(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

AG_INLINE float float_of_f16(uint32_t half) {
  const uint32_t magnitude = half & 0x7FFF;
  uint32_t bits = (magnitude << 13) + (magnitude >= 0x7C00 ? 224 << 23 : 112 << 23);
  if (magnitude < 0x400) bits = bits_of_float(static_cast<float>(magnitude) * 0x1p-24F);
  return float_of_bits(bits | (half & 0x8000) << 16);
}

/// Rounds to nearest even, as does the next.
AG_INLINE uint16_t f16_of_float(float value) {
  const uint32_t magnitude = bits_of_float(value) & 0x7FFFFFFF;
  uint32_t half = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5, the last place of a float is that of a subnormal half.
  if (magnitude < 113 << 23) half = bits_of_float(float_of_bits(magnitude) + 0.5F) - (126 << 23);
  if (magnitude >= 143 << 23) half = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  return static_cast<uint16_t>(half | (bits_of_float(value) >> 16 & 0x8000));
}

AG_INLINE uint16_t bf16_of_float(float value) {
  const uint32_t bits = bits_of_float(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
  return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/// An f64 tensor needs Real = double.
template <class Real>
AG_INLINE Real load_real(const Strided& x, int64_t offset) {
  if (x.dtype == DType::f32) return static_cast<const float*>(x.data)[offset];
  if constexpr (sizeof(Real) == 8) {
    if (x.dtype == DType::f64) return static_cast<const double*>(x.data)[offset];
  }
  const uint32_t half = static_cast<const uint16_t*>(x.data)[offset];
  return x.dtype == DType::bf16 ? float_of_bits(half << 16) : float_of_f16(half);
}

template <class Real>
AG_INLINE void store_real(const Strided& x, int64_t offset, Real value) {
  const auto single = static_cast<float>(value);
  if (x.dtype == DType::f32) {
    static_cast<float*>(x.data)[offset] = single;
  } else if (sizeof(Real) == 8 && x.dtype == DType::f64) {
    static_cast<double*>(x.data)[offset] = value;
  } else {
    static_cast<uint16_t*>(x.data)[offset] =
        x.dtype == DType::bf16 ? bf16_of_float(single) : f16_of_float(single);
  }
}

}  // namespace attention_grid
