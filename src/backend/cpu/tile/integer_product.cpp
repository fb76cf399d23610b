#include "backend/cpu/tile/integer_product.h"

#ifdef AG_INTEGERS
#include <cpuid.h>

#include "backend/cpu/tile/strips.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

constexpr bool kAvx512 = kLanes == 16;

bool has_vnni() {
  if (kAvx512) return __builtin_cpu_supports("avx512vnni");
  // clang 14 has no name for AVX-VNNI. A virtual machine takes microseconds to answer.
  static const bool has = [] {
    unsigned eax = 0;
    unsigned other = 0;
    return __get_cpuid_count(7, 1, &eax, &other, &other, &other) != 0 && (eax >> 4 & 1) != 0;
  }();
  return has;
}

/// The instructions are spelled out, so that VNNI needs no further copy of all kernels. Both forms
/// are exact, and so give the same bits.
template <bool Vnni>
struct Integers {
  ProductFactors factors;

  AG_INLINE static Vec step(Vec a, Vec b, Vec sum) {
    if constexpr (kAvx512) {
      asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    } else if constexpr (Vnni) {
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    } else {
      Vec products;
      asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    }
    return sum;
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
bool integer_products_gain() { return has_vnni() || (!kAvx512 && !__builtin_cpu_is("amdfam17h")); }

void multiply_integers(Broadcast a, Tile b, Tile c, Extent extent, const ProductFactors& factors) {
  const auto run = [&]<class Arithmetic>(Arithmetic arithmetic) {
    all_strips<kPanel / kLanes>(
        Operands<Arithmetic>{a, b, c, extent.depth, extent.ahead, arithmetic}, extent.rows,
        ceil_div(extent.columns, kLanes));
  };
  if constexpr (!kAvx512) {
    if (!has_vnni()) return run(Integers<kAvx512>{factors});
  }
  run(Integers<true>{factors});
}

}  // namespace attention_grid::cpu::AG_TARGET
#endif
