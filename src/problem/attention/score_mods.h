// The logit formula of every back end, and which fast paths it allows.
//
//   x = scale * q.k
//   logit = softcap * tanh(x / softcap) + bias + relative_bias[d] - slope * |d|,
//
// where the *distance* d is the key's row less the query's position. A back end lends its way of
// holding a tile of scores, be that one number, rows of vectors or a warp's registers:
//
//   struct Scores {
//     using Value = ...;  // A number or a vector, with the static functions splat(Real),
//                         // multiply(a, b), fma(a, b, c), abs(a) and tanh(a).
//
//     void map(f);         // score = f(score)
//     void map_saving(f);  // score = f(score, saved&), and `saved` is kept for the backward pass.
//
//     // score = f(score, the entry of a tensor [batch, head], d)
//     void map_by_distance(const Strided& per_head, f);
//
//     // Each adds a tensor's entries. One of -inf hides the key even when its product is NaN.
//     void add_relative_bias(const ScoreMods& mods);
//     void add_bias(const Strided& bias);
//
//     // In a tile of gradients: gradient *= f(saved), but a gradient of 0 stays 0.
//     void chain(f);
//   };
#pragma once

#include "core/portable.h"

namespace attention_grid {

/// The formula's numbers in the precision of a kernel, since fp64 is slow on most GPUs.
template <class Real>
struct ScoreConstants {
  Real scale = 1;
  Real softcap = 0;
  Real scale_over_softcap = 0;
};

struct ScoreMods {
  double scale = 1;
  double softcap = 0;  ///< 0 when there is none.
  Strided bias;
  Strided relative_bias;  ///< Head and column.
  int32_t radius = 0;     ///< Of `relative_bias`.
  Strided slopes;         ///< Batch and head.
  Strided sinks;          ///< Head. A logit that joins the sum of each row, and has no value.

  /// Whether a logit depends on where its query and key are.
  AG_INLINE bool reads_positions() const { return bias || relative_bias || slopes; }

  /// Whether a logit can be -inf for a key that the plan shows.
  AG_INLINE bool can_hide() const { return bias || relative_bias; }

  /// Whether the formula is scale * q.k + bias, with or without a bias.
  AG_INLINE bool is_affine() const { return softcap == 0 && !relative_bias && !slopes; }

  /// Whether it is scale * q.k, so that a kernel may leave the scale to its exponential.
  AG_INLINE bool only_scales() const { return is_affine() && !bias; }

  /// Whether apply() saves anything for differentiate().
  AG_INLINE bool saves() const { return softcap != 0; }

  AG_INLINE int32_t relative_column(int32_t distance) const {
    return radius + clamped(distance, -radius, radius);
  }

  template <class Real>
  AG_INLINE ScoreConstants<Real> constants() const {
    return {static_cast<Real>(scale), static_cast<Real>(softcap),
            static_cast<Real>(softcap == 0 ? 0 : scale / softcap)};
  }

  /// Turns products into logits.
  template <class Real, class Scores>
  AG_INLINE void apply(const ScoreConstants<Real>& constants, const Scores& scores) const {
    using Value = typename Scores::Value;
    if (constants.softcap != 0) {
      const Value inward = Scores::splat(constants.scale_over_softcap);
      const Value cap = Scores::splat(constants.softcap);
      scores.map_saving([=](Value product, Value& fraction) {
        fraction = Scores::tanh(Scores::multiply(product, inward));
        return Scores::multiply(fraction, cap);
      });
    } else {
      const Value factor = Scores::splat(constants.scale);
      scores.map([=](Value product) { return Scores::multiply(product, factor); });
    }
    if (bias) scores.add_bias(bias);
    if (relative_bias) scores.add_relative_bias(*this);
    if (slopes) {
      scores.map_by_distance(slopes, [](Value logit, Value slope, Value distance) {
        return Scores::fma(-Scores::abs(distance), slope, logit);
      });
    }
  }

  /// Turns the gradient of the logits into that of scale * q.k.
  template <class Real, class Scores>
  AG_INLINE static void differentiate(const ScoreConstants<Real>& constants,
                                      const Scores& gradients) {
    using Value = typename Scores::Value;
    if (constants.softcap == 0) return;
    gradients.chain(
        [](Value fraction) { return Scores::fma(-fraction, fraction, Scores::splat(1)); });
  }
};

}  // namespace attention_grid
