// exp and tanh on vectors, and the scalar functions that kernels need.
#pragma once

#include "backend/cpu/simd/vector.h"

namespace attention_grid::cpu::AG_TARGET {

inline constexpr double kLn2 = 0.693147180559945309417;
inline constexpr int kMantissaBits = kSingle ? 23 : 52;
inline constexpr Int kExponentBias = kSingle ? 127 : 1023;

AG_INLINE Real scalar_exp(Real x) { return kSingle ? __builtin_expf(x) : __builtin_exp(x); }
AG_INLINE Real scalar_log(Real x) { return kSingle ? __builtin_logf(x) : __builtin_log(x); }

/// exp(unit * x) for x <= 0 and a fixed positive unit, whose multiplication is free. The result is
/// exactly 1 at 0, exactly 0 below the normal range and at -inf, and NaN at NaN.
class Exponential {
 public:
  AG_INLINE explicit Exponential(double unit = 1)
      : to_base2_(splat(static_cast<Real>(unit / kLn2))),
        lowest_(splat(static_cast<Real>(-kExponentBias * kLn2 / unit))) {}

  AG_INLINE Vec operator()(Vec x) const {
    const Split s = split(x);
    return fma(quick_slope(s.fraction), s.fraction, splat(1)) * s.power;
  }

  /// Off by 1e-4 at most: for weights of values that have 16 bits.
  AG_INLINE Vec roughly(Vec x) const {
    const Split s = split(x);
    const Vec f = s.fraction;
    const Vec slope =
        fma(fma(splat(0.0550089314F), f, splat(0.242210967F)), f, splat(0.693282928F));
    return fma(slope, f, splat(1)) * s.power;
  }

  /// exp(unit * x) - 1, to full relative precision near 0.
  AG_INLINE Vec minus_one(Vec x) const {
    const Split s = split(x);
    return fma(series<1>(s.fraction, kLn2) * s.fraction, s.power, s.power - 1);
  }

 private:
  /// The result is power * 2^fraction, with |fraction| <= 1/2.
  struct Split {
    Vec power;
    Vec fraction;
  };

  AG_INLINE Split split(Vec x) const {
    // Adding 1.5 * 2^mantissa rounds to an integer, and leaves the biased exponent in the low bits.
    const Vec shifter = splat(static_cast<Real>((Int{3} << (kMantissaBits - 1)) + kExponentBias));
    x = maximum(lowest_, x);
    const Vec shifted = fma(x, to_base2_, shifter);
    return {bit_cast<Vec>(bit_cast<Ints>(shifted) << kMantissaBits),
            fma(x, to_base2_, shifter - shifted)};
  }

  /// The Taylor series of (2^f - 1) / f, from the term with the given coefficient on.
  template <int Degree>
  AG_INLINE static Vec series(Vec f, double coefficient) {
    const Vec term = splat(static_cast<Real>(coefficient));
    if constexpr (Degree == (kSingle ? 7 : 13)) {
      return term;
    } else {
      return fma(series<Degree + 1>(f, coefficient * kLn2 / (Degree + 1)), f, term);
    }
  }

  /// (2^f - 1) / f, fitted so that 2^f is off by 9e-8 at most.
  AG_INLINE static Vec quick_slope(Vec f) {
    if constexpr (!kSingle) return series<1>(f, kLn2);
    Vec sum = fma(splat(0.00132647273F), f, splat(0.00967151277F));
    sum = fma(sum, f, splat(0.0555073374F));
    sum = fma(sum, f, splat(0.240222421F));
    return fma(sum, f, splat(0.693146978F));
  }

  Vec to_base2_;
  Vec lowest_;
};

AG_INLINE Vec abs(Vec x) { return bit_cast<Vec>(bit_cast<Ints>(x) & ~bit_cast<Ints>(-Vec{})); }

AG_INLINE Vec tanh(Vec x) {
  const Vec e = Exponential(2).minus_one(-abs(x));
  const Vec negative = e / (e + 2);
  return x > 0 ? -negative : negative;
}

}  // namespace attention_grid::cpu::AG_TARGET
