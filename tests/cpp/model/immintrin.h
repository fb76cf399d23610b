// The AVX-512 intrinsics that the kernels use, in plain C++ after Intel's manual.
#pragma once

#include <cstddef>

#include "core/reals.h"

// The kernels' empty asm statements name registers that this processor may lack.
#define asm(...)

using __m128i = int8_t __attribute__((vector_size(16)));
using __m256i = uint16_t __attribute__((vector_size(32)));
using __m512i = uint32_t __attribute__((vector_size(64)));
using __m512bh = __m512i;
using __m512 = float __attribute__((vector_size(64)));
inline constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

namespace model {

using namespace attention_grid;

using Bytes = int8_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(64)));
using Longs = int64_t __attribute__((vector_size(64)));

/// A `Vector` of the elements `element(i)`, as a `Result`.
template <class Vector, class Result = Vector>
AG_INLINE Result each(const auto& element) {
  Vector x;
  for (std::size_t i = 0; i < sizeof x / sizeof x[0]; ++i) x[i] = element(i);
  return Result(x);
}

AG_INLINE float flushed(float x) {
  return __builtin_fabsf(x) < 0x1p-126F ? __builtin_copysignf(0, x) : x;
}

AG_INLINE float add_bf16_product(uint32_t a, uint32_t b, float sum) {
  return flushed(__builtin_fmaf(flushed(float_of_bits(a << 16)), flushed(float_of_bits(b << 16)),
                                flushed(sum)));
}

#define AG_MODEL(Result, name, parameters, Vector, ...)                               \
  [[gnu::noinline, maybe_unused]] static Result _mm512_##name parameters {            \
    return each<Vector, Result>([&]([[maybe_unused]] int i) { return __VA_ARGS__; }); \
  }

// clang-format off
AG_MODEL(__m512, fmadd_ps, (__m512 a, __m512 b, __m512 c), __m512, __builtin_fmaf(a[i], b[i], c[i]))
AG_MODEL(__m512, max_ps, (__m512 a, __m512 b), __m512, a[i] > b[i] ? a[i] : b[i])
AG_MODEL(__m512, sqrt_ps, (__m512 a), __m512, __builtin_sqrtf(a[i]))
AG_MODEL(__m512, cvtph_ps, (__m256i a), __m512, float_of_f16(a[i]))
AG_MODEL(__m256i, cvtps_ph, (__m512 a, int), __m256i, f16_of_float(a[i]))
AG_MODEL(__m256i, cvtepi32_epi16, (__m512i a), __m256i, a[i])
AG_MODEL(__m512i, cvtepu16_epi32, (__m256i a), __m512i, a[i])
AG_MODEL(__m512i, cvtepi8_epi32, (__m128i a), __m512i, a[i])
AG_MODEL(__m512i, slli_epi32, (__m512i a, int bits), __m512i, a[i] << bits)
AG_MODEL(__m512i, set1_epi64, (int64_t a), Longs, a)
AG_MODEL(__m512, permutexvar_ps, (__m512i from, __m512 a), __m512, a[from[i] % 16])
AG_MODEL(__m512i, permutexvar_epi16, (__m512i from, __m512i a), Halves,
         Halves(a)[Halves(from)[i] % 32])
AG_MODEL(__m512i, shuffle_epi8, (__m512i a, __m512i from), Bytes,
         Bytes(from)[i] < 0 ? 0 : Bytes(a)[i / 16 * 16 + Bytes(from)[i] % 16])
AG_MODEL(__m512i, maddubs_epi16, (__m512i a, __m512i b), Halves,
         clamped((Bytes(a)[2 * i] & 255) * Bytes(b)[2 * i] +
                 (Bytes(a)[2 * i + 1] & 255) * Bytes(b)[2 * i + 1], -32768, 32767))
AG_MODEL(__m512bh, cvtne2ps_pbh, (__m512 high, __m512 low), Halves,
         bf16_of_float(flushed(i < 16 ? low[i] : high[i - 16])))
AG_MODEL(__m512, dpbf16_ps, (__m512 c, __m512bh a, __m512bh b), __m512,
         add_bf16_product(a[i], b[i], add_bf16_product(a[i] >> 16, b[i] >> 16, c[i])))
AG_MODEL(__m512i, maskz_loadu_epi8, (uint64_t mask, const void* from), Bytes,
         (mask >> i & 1) != 0 ? static_cast<const int8_t*>(from)[i] : 0)
// clang-format on

[[gnu::noinline, maybe_unused]] static void _mm512_mask_storeu_epi8(void* to, uint64_t mask,
                                                                    __m512i a) {
  for (int i = 0; i < 64; ++i) {
    if ((mask >> i & 1) != 0) static_cast<int8_t*>(to)[i] = Bytes(a)[i];
  }
}

}  // namespace model

using namespace model;
