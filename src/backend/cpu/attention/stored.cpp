#include "backend/cpu/attention/stored.h"

#include "backend/cpu/simd/int8.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

template <bool HasFactors>
bool load_stored(const Rows& rows, Tile to) {
#ifndef AG_DOUBLE
  if (rows.tensor.dtype == DType::i8) {
    const Int8Format format = {rows.width, HasFactors};
    Ints finite = Ints{} - 1;
    for (int i = 0; i < rows.count; ++i) {
      const Code* row = static_cast<const Code*>(rows.tensor.data) + rows.offsets[i];
      const Vec scale = splat(load<Real>(row + format.scale_byte()));
      const auto put = [&](int c, Vec x) {
        if constexpr (HasFactors) {
          const uint32_t factors = load<uint32_t>(row + format.factor_byte(c)) >> c % 8;
          const Words each = (Words{} + factors) >> (lane_numbers() & ~3U) & 0xF;
          x *= __builtin_convertvector(bit_cast<Ints>(each), Vec);
        }
        finite &= is_finite(x * scale);
        store(to[i] + c, x * scale);
      };
      int c = 0;
      for (; c + kLanes <= rows.width; c += kLanes) put(c, read(row + c));
      if (kLanes > Int8Format::kMultiple && c < rows.width) {
        Code last[greater(kLanes, Int8Format::kMultiple)] = {};
        __builtin_memcpy(last, row + c, Int8Format::kMultiple);
        put(c, read(last));
      }
    }
    return !any(~finite);
  }
#endif
  return load_rows(rows, to);
}

}  // namespace

bool load_keys(const Rows& rows, Tile to) { return load_stored<true>(rows, to); }
bool load_values(const Rows& rows, Tile to) { return load_stored<false>(rows, to); }

}  // namespace attention_grid::cpu::AG_TARGET
