// The arithmetic of AFT, for a CPU's vectors and a GPU's scalars alike. `exp` takes arguments of at
// most 87.
//
// With p(t, j) = exp(k[j] + w(t, j) - row_max[t]), x = grad * sigmoid(q) * scale and
// y = grad * out * scale:
//   dv[j] = sum over t of p x[t]
//   dk[j] = sum over t of p (x[t] v[j] - y[t]), and each term is also the gradient of w(t, j).
// So the backward pass is a forward pass with the logits -row_max and the two values x and y.
#pragma once

#include <cmath>

#include "problem/aft/problem.h"

namespace attention_grid {

/// Two sums, x * exp(row_max) and y * exp(row_max). In the forward pass they are the weighted
/// values and the weights. Empty sums have the lowest finite maximum, so that no two infinities are
/// subtracted.
template <class T>
struct AftSums {
  T row_max;
  T x;
  T y;

  template <class Exp>
  AG_INLINE void add(const AftSums& other, const Exp& exp) {
    const T rise = other.row_max - row_max;
    const auto higher = rise > 0;
    const T lower = exp(higher ? -rise : rise);
    row_max = higher ? other.row_max : row_max;
    x = (higher ? x : other.x) * lower + (higher ? other.x : x);
    y = (higher ? y : other.y) * lower + (higher ? other.y : y);
  }
};

/// AftSums of millions of terms, each of which may be smaller than a rounding step of the sum. What
/// rounding drops is carried along (Kahan's summation). Raising the maximum rounds as well, so the
/// maximum stays until a term exceeds it by more than 1.
template <class T>
struct AftLongSums {
  AftSums<T> sums;
  T x_rest = {};
  T y_rest = {};

  template <class Exp>
  AG_INLINE void add(const AftSums<T>& other, const Exp& exp) {
    const T one = T{} + 1;
    const T rise = other.row_max - sums.row_max;
    const auto higher = rise > 1;
    const T factor = exp(higher ? -rise : rise);
    const T own = higher ? factor : one;
    const T theirs = higher ? one : factor;
    sums.row_max = higher ? other.row_max : sums.row_max;
    add_to(sums.x, x_rest, own, other.x * theirs);
    add_to(sums.y, y_rest, own, other.y * theirs);
  }

 private:
  AG_INLINE static void add_to(T& sum, T& rest, T keep, T term) {
    const T old = sum * keep;
    const T addend = term + rest * keep;
    sum = old + addend;
    const T dropped = addend - (sum - old);
    rest = dropped * 0 == 0 ? dropped : T{};  // An infinite sum stays infinite.
  }
};

template <class T, class Exp>
AG_INLINE T aft_gate(T q, const Exp& exp) {
  const T most = T{} + 87;
  const T x = -q;
  return 1 / (1 + exp(most < x ? most : x));
}

/// A query that sees nothing has the scale 0, and a maximum that gives it the lowest logit
/// backward.
template <class T>
struct AftOutput {
  T out;
  T row_max;
  T scale;
};

template <class T, class Exp>
AG_INLINE AftOutput<T> aft_output(T q, const AftSums<T>& sums, const Exp& exp) {
  const auto empty = sums.y == 0;
  const T scale = empty ? T{} : 1 / sums.y;
  return {empty ? T{} : sums.x * scale * aft_gate(q, exp), empty ? -sums.row_max : sums.row_max,
          scale};
}

template <class T>
struct AftQueryTerms {
  T x;
  T y;
  T dq;
};

template <class T, class Exp>
AG_INLINE AftQueryTerms<T> aft_query_terms(T q, T out, T grad, T scale, const Exp& exp) {
  const T gate = aft_gate(q, exp);
  const T whole = grad * out;
  return {grad * scale * gate, whole * scale, scale == 0 ? T{} : whole * (1 - gate)};
}

/// Decodes the channels of sequence `b` that `lanes` stands for. It has the types Number and Value,
/// the constant kLowest, `exp`, and read(tensor, row) and write(tensor, row, value).
template <class Lanes>
AG_INLINE void aft_decode_lanes(const AftProblem& p, const AftStates& states, int64_t b,
                                const Lanes& lanes) {
  using Number = typename Lanes::Number;
  using T = typename Lanes::Value;
  const T one = T{} + 1;
  const T lowest = one * Lanes::kLowest;
  const T hidden = T{} - static_cast<Number>(INFINITY);
  const int32_t kept = p.origin;
  const int32_t keys = AftStates::kSumRows;
  const int32_t values = keys + kept;
  const int32_t rests = values + kept;

  // Token i of the kept tokens and the new ones together.
  const auto token = [&](int32_t i) -> AftSums<T> {
    if (i < kept ? !states.state : p.hides(b, i - kept)) return {hidden, T{}, one};
    if (i >= kept) return {lanes.read(p.k, i - kept), lanes.read(p.v, i - kept), one};
    return {lanes.read(states.state, keys + i), lanes.read(states.state, values + i), one};
  };

  AftLongSums<T> far = {{lowest, T{}, T{}}};
  const auto stored = [&](int32_t row) { return lanes.read(states.state, row); };
  if (states.state) far = {{stored(0), stored(1), stored(2)}, stored(rests), stored(rests + 1)};
  int32_t end = p.length;
  while (end > 0 && p.hides(b, end - 1)) --end;
  const auto keep = [&] {
    lanes.write(states.next, 0, far.sums.row_max);
    lanes.write(states.next, 1, far.sums.x);
    lanes.write(states.next, 2, far.sums.y);
    lanes.write(states.next, rests, far.x_rest);
    lanes.write(states.next, rests + 1, far.y_rest);
    for (int32_t i = 0; i < kept; ++i) {
      const AftSums<T> near = token(end + i);
      lanes.write(states.next, keys + i, near.row_max);
      lanes.write(states.next, values + i, near.x);
    }
  };

  for (int32_t t = 0;; ++t) {
    if (t == end) keep();
    if (t == p.length) return;
    AftSums<T> sums = far.sums;
    for (int32_t m = 0; m <= kept; ++m) {
      const Number w = p.weights ? *p.weights.template at<Number>(b, 0, t, m) : 0;
      if (w < Lanes::kLowest) continue;
      const AftSums<T> near = token(t + m);
      sums.add({near.row_max + w, near.x, near.y}, lanes.exp);
    }
    lanes.write(p.out, t, aft_output(lanes.read(p.q, t), sums, lanes.exp).out);
    far.add(token(t), lanes.exp);
  }
}

}  // namespace attention_grid
