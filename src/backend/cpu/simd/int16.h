// Products of pairs of int16, summed in 32 bits.
//
// add_products<Fused>(a, b, sum) adds the two products of a and b in each lane to the integer in
// `sum`. With `Fused` it is one instruction of VNNI. Both forms are exact, so their bits agree.
#pragma once

#include "backend/cpu/simd/vector.h"

#ifndef AG_DOUBLE
#ifdef __AVX2__
#include "backend/cpu/simd/int16_x86.h"
#endif

namespace attention_grid::cpu::AG_TARGET {

#ifndef __AVX2__
template <bool Fused>
AG_INLINE Vec add_products(Shorts a, Shorts b, Vec sum) {
#if defined(AG_NEON)
  const Ints products =
      vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#elif defined(__SSE2__)
  const auto products = bit_cast<Ints>(__builtin_ia32_pmaddwd128(a, b));
#else
  const auto high = [](Shorts x) { return bit_cast<Ints>(x) >> 16; };
  const auto low = [](Shorts x) { return bit_cast<Ints>(bit_cast<Words>(x) << 16) >> 16; };
  const Ints products = low(a) * low(b) + high(a) * high(b);
#endif
  return in_register(bit_cast<Vec>(bit_cast<Words>(sum) + bit_cast<Words>(products)));
}
#endif

/// Calls `body.operator()<Fused>()` with the faster form that the processor has.
AG_INLINE void with_short_products(const auto& body) {
#ifdef __AVX2__
  if (has_vnni()) return body.template operator()<true>();
#endif
  body.template operator()<false>();
}

}  // namespace attention_grid::cpu::AG_TARGET
#endif
