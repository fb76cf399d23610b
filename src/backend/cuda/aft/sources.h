// The sources of each direction, one channel at a time. See problem/aft/problem.h.
//
// A GPU has exponentials to spare, so every pair takes its own, against an exact running maximum.
#pragma once

#include "backend/cuda/common/elements.h"
#include "backend/cuda/runtime.h"
#include "problem/aft/formulas.h"

namespace attention_grid::cuda::aft {

using Sums = AftSums<float>;

inline constexpr float kLowest = -3.402823466e38F;
inline constexpr float kHidden = -__builtin_huge_valf();
inline constexpr int32_t kGranule = 32;

struct Exp {
  AG_DEVICE float operator()(float x) const { return ptx::exp2(x * 1.442695041F); }
};

AG_DEVICE Sums no_sums() { return {kLowest, 0, 0}; }

/// One channel of one sequence.
struct Channel {
  int64_t b;
  int32_t c;
  int32_t head;

  AG_DEVICE static Channel of(const AftProblem& p, int64_t b, int32_t c) {
    return {b, c, p.head_dim == 1 ? c : c / p.head_dim};
  }

  AG_DEVICE float read(const Strided& x, int32_t t) const {
    return load_element(x, x.offset(b, 0, t, c));
  }
  AG_DEVICE void write(const Strided& x, int32_t t, float value) const {
    store_element(x, x.offset(b, 0, t, c), value);
  }
};

/// The logit of padding is kHidden, and its value 0.
AG_DEVICE Sums key_at(const AftProblem& p, Channel channel, int32_t j) {
  if (p.hides(channel.b, j)) return {kHidden, 0, 1};
  return {load_element(p.k, p.k.offset(channel.b, 0, j, channel.head)), channel.read(p.v, j), 1};
}

/// The logit of a query that sees nothing is kHidden. Also gives the gradient of q.
AG_DEVICE Sums query_at(const AftProblem& p, const Strided& grad, Channel channel, int32_t t,
                        float* dq = nullptr) {
  const float scale = *p.scale.at<float>(channel.b, 0, t, channel.c);
  const float row_max = *p.row_max.at<float>(channel.b, 0, t, channel.c);
  const AftQueryTerms<float> terms = aft_query_terms(channel.read(p.q, t), channel.read(p.out, t),
                                                     channel.read(grad, t), scale, Exp{});
  if (dq != nullptr) *dq = terms.dq;
  return scale == 0 ? Sums{kHidden, 0, 0} : Sums{-row_max, terms.x, terms.y};
}

/// What a pair adds to the gradients of its key, which is also that of its weight, and its value.
struct PairGradient {
  float k;
  float v;
};

AG_DEVICE PairGradient pair_gradient(const Sums& query, const Sums& key, float w) {
  if (w == kHidden || key.row_max == kHidden || query.row_max == kHidden) return {0, 0};
  const float share = Exp{}((key.row_max + w) + query.row_max);
  return {share * (query.x * key.x - query.y), share * query.x};
}

/// The sums over the granules before each boundary between granules, and over those after it.
struct Carries {
  Sums* before;  ///< [B, boundaries, C].
  Sums* after;   ///< The same memory, if only one side has sources.
  int32_t boundaries;
  int32_t channels;
  AftReach reach;

  AG_DEVICE int64_t index(int64_t b, int32_t boundary, int32_t c) const {
    return (b * boundaries + boundary) * channels + c;
  }

  AG_DEVICE Sums outside(Channel channel, Tokens window) const {
    Sums sums = no_sums();
    if (reach.sees_before) sums = before[index(channel.b, window.begin / kGranule, channel.c)];
    if (reach.sees_after) {
      sums.add(after[index(channel.b, ceil_div(window.end, +kGranule), channel.c)], Exp{});
    }
    return sums;
  }
};

/// Of the keys; or with `gradients` of the queries, whose own gradient it then writes.
Carries carry(const AftProblem& p, const AftResults* gradients, Call& call);

void write_weight_gradient(const AftProblem& p, const AftResults& gradients, Call& call);

}  // namespace attention_grid::cuda::aft
