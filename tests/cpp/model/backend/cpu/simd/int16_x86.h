// VNNI in plain C++.
#pragma once

#include "backend/cpu/simd/vector.h"

namespace attention_grid::cpu::AG_TARGET {

inline bool has_vnni() { return true; }

template <bool Fused>
[[gnu::noinline]] Vec add_products(Shorts a, Shorts b, Vec sum) {
  return model::each<Words, Vec>([&](int i) {
    return bit_cast<Words>(sum)[i] + a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
  });
}

}  // namespace attention_grid::cpu::AG_TARGET
