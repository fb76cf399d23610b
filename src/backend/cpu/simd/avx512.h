// AVX-512 (F, BW, DQ and VL), with or without BF16. See baseline.h for what each name means.
#pragma once

// GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define AG_VECTOR_BYTES 64
#include "backend/cpu/simd/types.h"

namespace attention_grid::cpu::AG_TARGET {

inline constexpr int kStripVectors = 4;

AG_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
AG_INLINE Vec maximum(Vec a, Vec b) { return _mm512_max_ps(a, b); }

AG_INLINE Halves narrow(Words x) {
  return bit_cast<Halves>(_mm512_cvtepi32_epi16(bit_cast<__m512i>(x)));
}

AG_INLINE Vec from_bf16(Halves x) {
  return bit_cast<Vec>(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bit_cast<__m256i>(x)), 16));
}

AG_INLINE Vec from_f16(Halves x) { return _mm512_cvtph_ps(bit_cast<__m256i>(x)); }

AG_INLINE Halves to_f16(Vec x) {
  return bit_cast<Halves>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#define AG_MASKS
AG_INLINE Vec load_bytes(const void* from, int bytes) {
  return bit_cast<Vec>(_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from));
}

AG_INLINE void store_bytes(void* to, int bytes, Vec x) {
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, bit_cast<__m512i>(x));
}

#ifdef AG_PAIRS
inline constexpr int kPair = 2;

AG_INLINE Vec dot_pairs(Vec a, Vec b, Vec c) {
  return _mm512_dpbf16_ps(c, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
}

AG_INLINE Vec pair_neighbours(Vec low, Vec high) {
  return bit_cast<Vec>(_mm512_cvtne2ps_pbh(high, low));
}

AG_INLINE Vec pair_lanes(Vec even, Vec odd) {
  constexpr Words lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return bit_cast<Vec>(_mm512_permutexvar_epi16(bit_cast<__m512i>(lane | (lane + 16) << 16),
                                                bit_cast<__m512i>(pair_neighbours(even, odd))));
}
#else
inline constexpr int kPair = 1;

#define AG_INTEGERS
AG_INLINE Vec square_root(Vec x) { return _mm512_sqrt_ps(x); }
#endif

}  // namespace attention_grid::cpu::AG_TARGET
