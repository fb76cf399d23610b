// NEON on AArch64, with or without BF16. See baseline.h for what each name means.
#pragma once

#include <arm_neon.h>

#define AG_VECTOR_BYTES 16
#include "backend/cpu/simd/types.h"

namespace attention_grid::cpu::AG_TARGET {

inline constexpr int kStripVectors = 4;

#ifdef AG_DOUBLE
AG_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f64(c, a, b); }
AG_INLINE Vec maximum(Vec a, Vec b) { return vmaxq_f64(a, b); }
#else
AG_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
AG_INLINE Vec maximum(Vec a, Vec b) { return vmaxq_f32(a, b); }

AG_INLINE Halves narrow(Words x) { return vmovn_u32(x); }
AG_INLINE Vec from_bf16(Halves x) { return bit_cast<Vec>(vshll_n_u16(x, 16)); }
AG_INLINE Vec from_f16(Halves x) { return vcvt_f32_f16(bit_cast<float16x4_t>(x)); }
AG_INLINE Halves to_f16(Vec x) { return bit_cast<Halves>(vcvt_f16_f32(x)); }
#endif

#ifdef AG_PAIRS
inline constexpr int kPair = 2;

/// BFDOT rounds its two sums to odd, which has no bias but twice the error of rounding to nearest.
/// That is still far below the operands' own. Like x86, it takes subnormal numbers for 0.
AG_INLINE Vec dot_pairs(Vec a, Vec b, Vec c) {
  return vbfdotq_f32(c, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}

AG_INLINE Vec pair_neighbours(Vec low, Vec high) {
  return vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
}

AG_INLINE Vec pair_lanes(Vec even, Vec odd) {
  return pair_neighbours(vzip1q_f32(even, odd), vzip2q_f32(even, odd));
}
#else
inline constexpr int kPair = 1;
#endif

}  // namespace attention_grid::cpu::AG_TARGET
