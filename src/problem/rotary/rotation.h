// A validated rotary embedding, and the trigonometry that its kernels share.
#pragma once

#include "core/portable.h"
#include "core/reals.h"
#include "problem/attention/problem.h"

namespace attention_grid {

/// An angle in units of 2^-64 turns. Its products wrap around exactly, so the millionth position is
/// as accurate as the first with no double-precision arithmetic.
using Phase = uint64_t;

template <class Number>
struct CosineAndSine {
  Number cosine;
  Number sine;
};

/// The caller's factors, by position and pair.
struct AngleTables {
  Strided cosines;
  Strided sines;
  int64_t rows = 0;
  bool reversed = false;

  template <class Real>
  AG_INLINE CosineAndSine<Real> at(uint64_t position, int64_t pair) const {
    const int64_t row = clamped<int64_t>(static_cast<int64_t>(position), 0, rows - 1);
    const Real sine = load_real<Real>(sines, sines.offset(0, 0, row, pair));
    return {load_real<Real>(cosines, cosines.offset(0, 0, row, pair)), reversed ? -sine : sine};
  }
};

/// The steps of wider heads would not fit the 4 KB of a CUDA kernel's arguments.
inline constexpr int32_t kMaxRotaryDim = 512;

/// The fraction is between -1 and 1, or NaN for a float that is not finite or does not fit.
template <class Real>
struct Position {
  uint64_t whole = 0;
  Real fraction = 0;
};

struct Rotation {
  Strided x;
  Strided out;
  Strided positions;  ///< On the batch and row axes.
  Extents extents;
  int64_t offset = 0;
  int32_t pairs = 0;
  bool interleaved = false;
  bool has_fractions = false;  ///< Whether the positions are floats.
  double magnitude = 1;
  Phase steps[kMaxRotaryDim / 2] = {};  ///< How far each pair turns from one position to the next.
  AngleTables tables;                   ///< If they have rows, they replace `steps`.

  template <class Real>
  AG_INLINE Position<Real> position(int64_t b, int64_t i) const {
    const auto first = static_cast<uint64_t>(offset);
    if (!has_fractions) return {first + (positions ? positions.integer(b, 0, i) : i)};
    const auto exact = load_real<double>(positions, positions.offset(b, 0, i));
    if (!(exact > -0x1p63 && exact < 0x1p63)) return {first, float_of_bits(0x7FC00000)};
    const auto whole = static_cast<int64_t>(exact);
    return {first + whole, static_cast<Real>(exact - static_cast<double>(whole))};
  }

  /// The distance between the two channels of a pair.
  AG_INLINE int32_t gap() const { return interleaved ? 1 : pairs; }
  AG_INLINE int32_t first_channel(int32_t pair) const { return interleaved ? 2 * pair : pair; }
};

/// For `turns` within [-3/4, 3/4]: a Real, or a vector of them.
template <class Real, class Number>
AG_INLINE CosineAndSine<Number> cosine_and_sine(Number turns) {
  // Mirrored into the right half-plane, where the Taylor series need few terms.
  const Number half = turns < 0 ? Number{} - Real{0.5} : Number{} + Real{0.5};
  const auto mirrored = turns * half > Real{0.125};
  const Number angle = (mirrored ? half - turns : turns) * static_cast<Real>(6.283185307179586);
  const Number square = angle * angle;
  Number cosine = Number{} + 1;
  Number sine = cosine;
  constexpr int kDegree = sizeof(Real) == 4 ? 12 : 22;
#ifndef __CUDACC__
#pragma GCC unroll 11
#endif
  for (int n = kDegree; n > 0; n -= 2) {
    cosine = 1 - cosine * (square * (Real{1} / static_cast<Real>(n * (n - 1))));
    sine = 1 - sine * (square * (Real{1} / static_cast<Real>(n * (n + 1))));
  }
  return {mirrored ? -cosine : cosine, sine * angle};
}

/// A phase as a signed integer of the size of Real, whose unit is kTurnsPerUnit.
template <class Real>
AG_INLINE auto leading_bits(Phase phase) {
  if constexpr (sizeof(Real) == 4) {
    return static_cast<int32_t>(phase >> 32);
  } else {
    return static_cast<int64_t>(phase);
  }
}

template <class Real>
inline constexpr Real kTurnsPerUnit = sizeof(Real) == 4 ? 0x1p-32F : 0x1p-64F;

/// A step is at most a radian, so a fraction of one keeps an angle within 3/4 of a turn.
template <class Real>
AG_INLINE Real turns_of(Phase phase) {
  return static_cast<Real>(leading_bits<Real>(phase)) * kTurnsPerUnit<Real>;
}

struct RotaryKernels {
  void (*rotate)(const Rotation&, Call&);
};

}  // namespace attention_grid
