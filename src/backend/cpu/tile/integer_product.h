// The matrix product on pairs of int16, which x86 multiplies at up to twice the rate of fp32.
#pragma once

#include "backend/cpu/tile/product.h"

#ifdef AG_INTEGERS
namespace attention_grid::cpu::AG_TARGET {

/// Whether these products are faster than those of floats on this processor.
bool integer_products_gain();

/// Rounds x * factor to an int16 in the low half of each lane. Floats next to 1.5 * 2^23 are 1
/// apart, so the addition does the rounding.
AG_INLINE Words to_int16(Vec x, Vec factor) {
  return bit_cast<Words>(fma(x, factor, splat(0x1.8p23F)));
}

AG_INLINE Vec pair_int16(Words low, Words high) {
  return bit_cast<Vec>((low & 0xFFFF) | high << 16);
}

/// What the integer sums are multiplied by. Exactly one of `rows` and `keep` is given.
struct ProductFactors {
  const Real* columns;
  const Real* rows = nullptr;
  const Real* keep = nullptr;  ///< For each column of c, which is then added to.
};

/// c = a b * rows * columns, or c = c * keep + a b * columns. The depth counts pairs, the columns
/// are one panel at most, and each sum must fit 32 bits.
void multiply_integers(Broadcast a, Tile b, Tile c, Extent extent, const ProductFactors& factors);

}  // namespace attention_grid::cpu::AG_TARGET
#endif
