// Conversions between vectors and the element types of tensors.
#pragma once

#include "backend/cpu/simd/vector.h"

namespace attention_grid::cpu::AG_TARGET {

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};

AG_INLINE Vec read(const Real* from) { return load(from); }
AG_INLINE void write(Real* to, Vec x) { store(to, x); }

#ifndef AG_DOUBLE
AG_INLINE Vec read(const Bf16* from) { return from_bf16(load<Halves>(from)); }
AG_INLINE Vec read(const F16* from) { return from_f16(load<Halves>(from)); }
AG_INLINE void write(F16* to, Vec x) { store(to, to_f16(x)); }

AG_INLINE void write(Bf16* to, Vec x) {
  const auto bits = bit_cast<Words>(x);
  const Words nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  store(to, narrow(x == x ? nearest_even : Words{} + 0x7FC0));  // NOLINT(misc-redundant-expression)
}
#endif

#ifndef AG_MASKS
/// Copies fewer bytes than a vector has, in two pieces of a fixed size that may overlap.
template <int Piece = sizeof(Vec) / 2>
AG_INLINE void copy_bytes(void* to, const void* from, int bytes) {
  if constexpr (Piece > 2) {
    if (bytes < Piece) return copy_bytes<Piece / 2>(to, from, bytes);
  }
  const int last = bytes - Piece;
  __builtin_memcpy(to, from, Piece);
  __builtin_memcpy(static_cast<char*>(to) + last, static_cast<const char*>(from) + last, Piece);
}

AG_INLINE Vec load_bytes(const void* from, int bytes) {
  Vec x = {};
  copy_bytes(&x, from, bytes);
  return x;
}

AG_INLINE void store_bytes(void* to, int bytes, Vec x) { copy_bytes(to, &x, bytes); }
#endif

/// For 1 to kLanes - 1 elements. The other lanes are 0.
template <class Element>
AG_INLINE Vec read_first(const Element* from, int count) {
  const Vec bytes = load_bytes(from, count * static_cast<int>(sizeof(Element)));
  return read(reinterpret_cast<const Element*>(&bytes));
}

template <class Element>
AG_INLINE void write_first(Element* to, int count, Vec x) {
  Vec bytes = {};
  write(reinterpret_cast<Element*>(&bytes), x);
  store_bytes(to, count * static_cast<int>(sizeof(Element)), bytes);
}

/// Calls `body` with a null pointer to the element type of `dtype`.
template <class Body>
AG_INLINE void with_element([[maybe_unused]] DType dtype, const Body& body) {
#ifndef AG_DOUBLE
  if (dtype == DType::bf16) return body(static_cast<Bf16*>(nullptr));
  if (dtype == DType::f16) return body(static_cast<F16*>(nullptr));
#endif
  body(static_cast<Real*>(nullptr));
}

}  // namespace attention_grid::cpu::AG_TARGET
