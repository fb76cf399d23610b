// Vectors of the codes and factors of int8 rows (problem/quantize/format.h).
#pragma once

#include "backend/cpu/simd/vector.h"
#include "problem/quantize/format.h"

#ifndef AG_DOUBLE
namespace attention_grid::cpu::AG_TARGET {

enum class Code : int8_t {};

/// The codes in a vector. Each lane holds a group.
inline constexpr int kCodes = kLanes * Int8Format::kGroup;

using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));

AG_INLINE Vec read(const Code* from) {
#if defined(__AVX512F__)
  const auto wide = bit_cast<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  const auto wide = bit_cast<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  const Ints wide = bit_cast<Ints>((Words{} + load<uint32_t>(from)) << Words{24, 16, 8, 0}) >> 24;
#endif
  return __builtin_convertvector(wide, Vec);
}

template <std::size_t... Lane>
AG_INLINE Words lane_numbers(std::index_sequence<Lane...> /*lanes*/) {
  return Words{static_cast<uint32_t>(Lane)...};
}

AG_INLINE Words lane_numbers() { return lane_numbers(std::make_index_sequence<kLanes>{}); }

/// Codes times their factors. Each lane has channels 0 and 2 of its group, or 1 and 3.
struct Units {
  Shorts even;
  Shorts odd;
};

/// For a vector of codes. It may read four bytes of factors where it needs two.
AG_INLINE Units read_units(const char* codes, const char* factors) {
#if defined(__AVX512F__)
  const auto bytes = bit_cast<Words>(_mm512_shuffle_epi8(
      _mm512_set1_epi64(load<int64_t>(factors)), bit_cast<__m512i>(lane_numbers() / 2 * 0x10001)));
  const Words twice = bytes >> lane_numbers() % 2 * 4 & 0xF000F;
#else
  const Words once = (Words{} + load<uint32_t>(factors)) >> lane_numbers() * 4 & 0xF;
  const Words twice = once | once << 16;
#endif
  const auto times =
      [ codes = load<Shorts>(codes), twice ](int odd) __attribute__((always_inline)) {
#if defined(__AVX512F__)
    return bit_cast<Shorts>(
        _mm512_maddubs_epi16(bit_cast<__m512i>(twice << 8 * odd), bit_cast<__m512i>(codes)));
#elif defined(__AVX2__)
    return bit_cast<Shorts>(
        _mm256_maddubs_epi16(bit_cast<__m256i>(twice << 8 * odd), bit_cast<__m256i>(codes)));
#else
    return (bit_cast<Shorts>(bit_cast<Words>(codes) << (8 - 8 * odd)) >> 8) *
           bit_cast<Shorts>(twice);
#endif
  };
  return {times(0), times(1)};
}

/// The products of a and b, added in twos. Which two share a lane depends on the instruction set.
AG_INLINE Ints multiply_shorts(Shorts a, Shorts b) {
#if defined(__AVX512F__)
  return bit_cast<Ints>(_mm512_madd_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b)));
#elif defined(__AVX2__)
  return bit_cast<Ints>(_mm256_madd_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
#elif defined(AG_NEON)
  return vmlal_high_s16(vmull_s16(vget_low_s16(a), vget_low_s16(b)), a, b);
#else
  const auto high = [](Shorts x) { return bit_cast<Ints>(x) >> 16; };
  const auto low = [](Shorts x) { return bit_cast<Ints>(bit_cast<Words>(x) << 16) >> 16; };
  return low(a) * low(b) + high(a) * high(b);
#endif
}

}  // namespace attention_grid::cpu::AG_TARGET
#endif
