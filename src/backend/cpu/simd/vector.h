// The vector layer. A kernel source is compiled once for each target, with these macros:
//   AG_TARGET  the target's namespace
//   AG_REAL    float or double, the type of all arithmetic
//   AG_PAIRS   if defined, products take pairs of bf16; AG_UNPAIRED_TARGET then has those of float
// The compiler's flags select the instructions. Such a source must not use inline functions of the
// standard library, for the reason given at AG_INLINE.
#pragma once

#include <cstddef>
#include <utility>

#include "core/portable.h"

#if defined(__AVX512F__)
#include "backend/cpu/simd/avx512.h"
#elif defined(__AVX2__)
#include "backend/cpu/simd/avx2.h"
#elif defined(AG_NEON)
#include "backend/cpu/simd/neon.h"
#else
#include "backend/cpu/simd/baseline.h"
#endif

namespace attention_grid::cpu::AG_TARGET {

inline constexpr Real kInfinity = __builtin_inf();

AG_INLINE Vec splat(Real x) { return x - Vec{}; }

template <class V = Vec>
AG_INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
AG_INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

inline constexpr int kCacheLine = 64;

/// Into the second-level cache. The address is a number because it may lie outside any tensor.
AG_INLINE void prefetch(intptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0,
                     2);  // NOLINT(performance-no-int-to-ptr)
}

/// Stops the compiler from loading a value again for each of its uses.
AG_INLINE Vec in_register(Vec x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

/// True in the lanes that are neither infinite nor NaN.
AG_INLINE Ints is_finite(Vec x) { return x * 0 == 0; }

AG_INLINE bool any(Ints mask) {
  Int bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane];
  return bits != 0;
}

AG_INLINE void fill(Real* to, int64_t count, Real value) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, splat(value));
}

template <std::size_t... Lane>
AG_INLINE Words lane_numbers(std::index_sequence<Lane...> /*lanes*/) {
  return Words{static_cast<uint32_t>(Lane)...};
}

AG_INLINE Words lane_numbers() { return lane_numbers(std::make_index_sequence<kLanes>{}); }

/// True in the lanes below `count`, which may be negative or past the last.
AG_INLINE Ints first_lanes(Int count) {
  return __builtin_convertvector(lane_numbers(), Ints) < count;
}

/// Cuts `a` and `b` into runs of `Run` lanes, and alternates between their even or odd runs.
template <int Run, int Odd, std::size_t... Lane>
AG_INLINE Vec alternate(Vec a, Vec b, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b,
                                 (((Lane & Run) != 0 ? kLanes - Run : 0) + Lane + Odd * Run)...);
}

template <int Run, int Odd>
AG_INLINE Vec alternate(Vec a, Vec b) {
  return alternate<Run, Odd>(a, b, std::make_index_sequence<kLanes>{});
}

/// Within each 16 bytes, the even or odd lanes of `a` and then those of `b`.
template <int Odd, std::size_t... Lane>
AG_INLINE Vec every_other(Vec a, Vec b, std::index_sequence<Lane...> /*lanes*/) {
  constexpr std::size_t kRun = 16 / sizeof(Real);
  return __builtin_shufflevector(
      a, b, (Lane % kRun / (kRun / 2) * kLanes + Lane / kRun * kRun + Lane * 2 % kRun + Odd)...);
}

/// Transposes kLanes vectors. The first rounds transpose the squares of 16 bytes, within which
/// shuffles are cheap, and the others swap ever larger off-diagonal blocks.
template <int Run = 1>
AG_INLINE void transpose(Vec* v) {
  constexpr auto kAll = std::make_index_sequence<kLanes>{};
  constexpr bool kWithin = Run * sizeof(Real) < 16;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if ((i & Run) != 0) continue;
    const Vec a = v[i];
    const Vec b = v[i + Run];
    v[i] = kWithin ? every_other<0>(a, b, kAll) : alternate<Run, 0>(a, b);
    v[i + Run] = kWithin ? every_other<1>(a, b, kAll) : alternate<Run, 1>(a, b);
  }
  if constexpr (2 * Run < kLanes) transpose<2 * Run>(v);
}

/// Lane i of the result combines the lanes of v[i], for kLanes vectors. Overwrites them. The first
/// rounds have the most shuffles, and keep within 16 bytes, where shuffles are cheap.
template <int Run = 1>
AG_INLINE Vec reduce_each(Vec* v, const auto& combine) {
  constexpr auto kAll = std::make_index_sequence<kLanes>{};
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes / 2 / Run; ++i) {
    const Vec a = v[2 * i];
    const Vec b = v[2 * i + 1];
    v[i] = Run * sizeof(Real) < 16 ? combine(every_other<0>(a, b, kAll), every_other<1>(a, b, kAll))
                                   : combine(alternate<Run, 0>(a, b), alternate<Run, 1>(a, b));
  }
  if constexpr (2 * Run < kLanes) return reduce_each<2 * Run>(v, combine);
  return v[0];
}

AG_INLINE Vec sum_each(Vec* v) {
  return reduce_each(v, [](Vec a, Vec b) { return a + b; });
}

}  // namespace attention_grid::cpu::AG_TARGET
