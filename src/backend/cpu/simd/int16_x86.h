// Products of int16 with AVX2 and AVX-512. They are written in assembly, so that VNNI needs no
// further copy of all kernels, and so that GCC does not move the sums between registers.
#pragma once

#include <cpuid.h>

#include "backend/cpu/simd/vector.h"

namespace attention_grid::cpu::AG_TARGET {

/// Whether this processor has VNNI for vectors of this width.
inline bool has_vnni() {
  if (kLanes == 16) return __builtin_cpu_supports("avx512vnni");
  // clang 14 has no name for AVX-VNNI. A virtual machine takes microseconds to answer.
  static const bool has = [] {
    unsigned eax = 0;
    unsigned other = 0;
    return __get_cpuid_count(7, 1, &eax, &other, &other, &other) != 0 && (eax >> 4 & 1) != 0;
  }();
  return has;
}

template <bool Fused>
AG_INLINE Vec add_products(Shorts a, Shorts b, Vec sum) {
  if constexpr (!Fused) {
    Vec products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  } else if constexpr (kLanes == 16) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }
  return sum;
}

}  // namespace attention_grid::cpu::AG_TARGET
