// AVX2 with FMA and F16C. See baseline.h for what each name means.
#pragma once

#include <immintrin.h>

#define AG_VECTOR_BYTES 32
#include "backend/cpu/simd/types.h"

namespace attention_grid::cpu::AG_TARGET {

inline constexpr int kStripVectors = 2;
inline constexpr int kPair = 1;

#ifdef AG_DOUBLE
AG_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_pd(a, b, c); }
AG_INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_pd(a, b); }
#else
AG_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
AG_INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }

#define AG_INTEGERS
AG_INLINE Vec square_root(Vec x) { return _mm256_sqrt_ps(x); }

AG_INLINE Halves narrow(Words x) {
  const auto wide = bit_cast<__m256i>(x);
  return bit_cast<Halves>(
      _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
}

AG_INLINE Vec from_bf16(Halves x) {
  return bit_cast<Vec>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bit_cast<__m128i>(x)), 16));
}

AG_INLINE Vec from_f16(Halves x) { return _mm256_cvtph_ps(bit_cast<__m128i>(x)); }

AG_INLINE Halves to_f16(Vec x) {
  return bit_cast<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#endif

}  // namespace attention_grid::cpu::AG_TARGET
