// Sets of up to 64 neighbouring keys, with the first key in bit 0.
#pragma once

#include <cstring>

#include "plan/plan.h"

namespace attention_grid {

/// The first index of `span` at which `holds`, which is false and then true; else its end.
template <class Predicate>
AG_INLINE int32_t first_where(Span span, const Predicate& holds) {
  while (!span.empty()) {
    const int32_t middle = (span.begin + span.end) / 2;
    span = holds(middle) ? Span{span.begin, middle} : Span{middle + 1, span.end};
  }
  return span.begin;
}

/// The lowest `count` bits, for a count within [0, 64].
AG_INLINE uint64_t low_bits(int32_t count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

/// Those of `keys` that lie in `span`.
AG_INLINE uint64_t span_bits(Span span, Span keys) {
  const Span both = overlap(span, keys);
  return both.empty() ? 0 : low_bits(both.end - both.begin) << (both.begin - keys.begin);
}

/// `bits` is not 0, here and in the next.
AG_INLINE int32_t lowest_bit(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __ffsll(static_cast<long long>(bits)) - 1;
#else
  return __builtin_ctzll(bits);
#endif
}

AG_INLINE int32_t highest_bit(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return 63 - __clzll(static_cast<long long>(bits));
#else
  return 63 - __builtin_clzll(bits);
#endif
}

/// Eight neighbouring booleans. The product moves the low bit of each byte into the top byte.
AG_INLINE uint64_t eight_flag_bits(const uint8_t* flags) {
  uint64_t bytes = 0;
#ifdef __CUDA_ARCH__
  if (reinterpret_cast<std::uintptr_t>(flags) % 8 == 0) {  // memcpy would read byte by byte.
    bytes = *reinterpret_cast<const uint64_t*>(flags);
  } else
#endif
  {
    memcpy(&bytes, flags, 8);
  }
  return bytes * 0x0102040810204080U >> 56;
}

/// Those of `keys` that are set in one row of a boolean tensor.
AG_INLINE uint64_t flag_bits(const Strided& tensor, int64_t b, int64_t h, int32_t row, Span keys) {
  const auto* flags = tensor.at<const uint8_t>(b, h, row, keys.begin);
  const int32_t count = keys.end - keys.begin;
  uint64_t bits = 0;
  if (tensor.column == 1 && count == 64) {
    for (int32_t key = 0; key < 64; key += 8) bits |= eight_flag_bits(flags + key) << key;
    return bits;
  }
  for (int32_t key = 0; key < count; ++key)
    bits |= uint64_t{flags[key * tensor.column] != 0} << key;
  return bits;
}

}  // namespace attention_grid
