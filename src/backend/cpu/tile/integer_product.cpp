#include "backend/cpu/tile/integer_product.h"

#ifdef AG_INTEGERS
#include "backend/cpu/simd/int16.h"
#include "backend/cpu/tile/strips.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

template <bool Fused>
struct Integers {
  ProductFactors factors;

  AG_INLINE static Vec step(Vec a, Vec b, Vec sum) {
    return add_products<Fused>(bit_cast<Shorts>(a), bit_cast<Shorts>(b), sum);
  }

  AG_INLINE void finish(Tile c, int first, const auto& sums) const {
    // Without in_register, GCC keeps the sums on the stack throughout the loop.
    const auto scaled = [columns = factors.columns](int column, Vec sum) {
      return __builtin_convertvector(bit_cast<Ints>(in_register(sum)), Vec) *
             load(columns + column);
    };
    if (factors.keep == nullptr) {
      store_block(sums, c, [&](const Real*, int row, int column, Vec sum) {
        return scaled(column, sum) * factors.rows[first + row];
      });
    } else {
      store_block(sums, c, [&](const Real* old, int, int column, Vec sum) {
        return fma(load(old), load(factors.keep + column), scaled(column, sum));
      });
    }
  }
};

}  // namespace

// Without VNNI a step is two instructions. They pay only where the addition has a unit of its own
// and the multiplication two, which is not so with 512 bits, nor on Zen 1 and 2.
bool integer_products_gain() {
  return has_vnni() || (kLanes == 8 && !__builtin_cpu_is("amdfam17h"));
}

void multiply_integers(Broadcast a, Tile b, Tile c, Extent extent, const ProductFactors& factors) {
  with_short_products([&]<bool Fused>() {
    const Operands<Integers<Fused>> operands = {a, b, c, extent.depth, extent.ahead, {factors}};
    all_strips<kPanel / kLanes>(operands, extent.rows, ceil_div(extent.columns, kLanes));
  });
}

}  // namespace attention_grid::cpu::AG_TARGET
#endif
