// Vectors of the codes and factors of int8 rows (problem/quantize/format.h).
#pragma once

#include "backend/cpu/simd/int16.h"
#include "problem/quantize/format.h"

#ifndef AG_DOUBLE
namespace attention_grid::cpu::AG_TARGET {

enum class Code : int8_t {};

/// The codes in a vector. Each lane holds a group.
inline constexpr int kCodes = kLanes * Int8Format::kGroup;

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

/// The channel of a vector of codes that a lane of interleave_codes() holds. The order is that in
/// which x86 interleaves, within each 16 bytes.
AG_INLINE constexpr int interleaved_channel(int vector, int lane) {
  return lane / 4 * 16 + vector / 2 * 8 + lane % 4 * 2 + vector % 2;
}

template <int Half, std::size_t... I>
AG_INLINE Shorts interleave(Shorts a, Shorts b, std::index_sequence<I...> /*elements*/) {
  return __builtin_shufflevector(a, b, (I / 8 * 8 + Half * 4 + I % 8 / 2 + I % 2 * 2 * kLanes)...);
}

/// Widens a vector of codes of each of two rows into four vectors, a channel of both to a lane.
AG_INLINE void interleave_codes(const char* first, const char* second, Shorts* to) {
  constexpr auto kElements = std::make_index_sequence<std::size_t{2} * kLanes>{};
  const auto a = load<Shorts>(first);
  const auto b = load<Shorts>(second);
  const Shorts halves[] = {interleave<0>(a, b, kElements), interleave<1>(a, b, kElements)};
#pragma GCC unroll 2
  for (int64_t i = 0; i < 2; ++i) {
    to[2 * i] = bit_cast<Shorts>(bit_cast<Words>(halves[i]) << 8) >> 8;
    to[2 * i + 1] = halves[i] >> 8;
  }
}

/// Lane i of the result is lane `from[i]` of x.
AG_INLINE Vec permute(Vec x, Ints from) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps(bit_cast<__m512i>(from), x);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, bit_cast<__m256i>(from));
#else
  return Vec{x[from[0]], x[from[1]], x[from[2]], x[from[3]]};
#endif
}

}  // namespace attention_grid::cpu::AG_TARGET
#endif
