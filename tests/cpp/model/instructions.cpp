// Applies each modelled instruction to three vectors. Compiled for the model and for the processor.
#include "backend/cpu/simd/int8.h"

namespace attention_grid::cpu::AG_TARGET {

void apply_instructions(const uint32_t* from, uint32_t* to) {
  const Vec a = load(from);
  const Vec b = load(from + kLanes);
  const Vec c = load(from + 2 * kLanes);
  const auto bits = [](Vec x) { return bit_cast<__m512i>(x); };
  const auto put = [&](auto result) { store(to += kLanes, result); };
  put(fma(a, b, c));
  put(maximum(a, b));
  put(_mm512_sqrt_ps(maximum(a, Vec{})));
  put(from_f16(to_f16(a)));
  put(from_bf16(narrow(bit_cast<Words>(a))));
  put(read(reinterpret_cast<const Code*>(from)));
  put(permute(a, bit_cast<Ints>(b)));
  put(_mm512_set1_epi64(load<int64_t>(from)));
  put(_mm512_shuffle_epi8(bits(a), bits(b)));
  put(_mm512_maddubs_epi16(bits(a), bits(b)));
  put(pair_lanes(a, b));
  put(dot_pairs(a, b, c));
  put(add_products<true>(bit_cast<Shorts>(a), bit_cast<Shorts>(b), c));
  put(add_products<false>(bit_cast<Shorts>(a), bit_cast<Shorts>(b), c));
}

}  // namespace attention_grid::cpu::AG_TARGET
