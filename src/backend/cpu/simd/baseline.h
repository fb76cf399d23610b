// What any 64-bit processor can do, in the compiler's own vector operations.
//
// Each instruction set supplies the same names:
//   kStripVectors   vectors in one row of a product's register block
//   kPair           how many elements of a product's operand share a 32-bit lane
//   fma, maximum    maximum(a, b) is NaN when b is
//   from_f16, to_f16, from_bf16, narrow
// One that has products of int16 also defines AG_INTEGERS and square_root. One that can move
// the first bytes of a vector alone defines AG_MASKS, load_bytes and store_bytes. One that is
// compiled with AG_PAIRS has a kPair of 2, and these:
//   dot_pairs(a, b, c)          c plus the dot product of the two bf16 pairs in each lane
//   pair_neighbours(low, high)  rounds to bf16, and pairs the neighbours of `low`, then of `high`
//   pair_lanes(even, odd)       rounds to bf16, and pairs each lane of `even` with that of `odd`
#pragma once

#define AG_VECTOR_BYTES 16
#include "backend/cpu/simd/types.h"

namespace attention_grid::cpu::AG_TARGET {

inline constexpr int kStripVectors = 2;
inline constexpr int kPair = 1;

AG_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
AG_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

#ifndef AG_DOUBLE
AG_INLINE Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }

AG_INLINE Vec from_bf16(Halves x) { return bit_cast<Vec>(__builtin_convertvector(x, Words) << 16); }

AG_INLINE Vec from_f16(Halves x) {
  const Words wide = __builtin_convertvector(x, Words);
  const Words size = wide & 0x7FFF;
  const Words normal = (size << 13) + (size >= 0x7C00 ? Words{} + (224 << 23) : 112 << 23);
  const Vec tiny = __builtin_convertvector(bit_cast<Ints>(size), Vec) * 0x1p-24F;
  return bit_cast<Vec>((size < 0x400 ? bit_cast<Words>(tiny) : normal) | (wide & 0x8000) << 16);
}

AG_INLINE Halves to_f16(Vec x) {
  const Words size = bit_cast<Words>(x) & 0x7FFFFFFF;
  const Words normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const Words tiny = bit_cast<Words>(bit_cast<Vec>(size) + 0.5F) - (126 << 23);
  const Words huge = size > 0x7F800000 ? Words{} + 0x7E00 : 0x7C00;
  const Words half = size >= 143 << 23 ? huge : (size < 113 << 23 ? tiny : normal);
  return narrow(half | (bit_cast<Words>(x) >> 16 & 0x8000));
}
#endif

}  // namespace attention_grid::cpu::AG_TARGET
