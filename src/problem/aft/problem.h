// A validated call to AFT, and which pairs of tokens have a weight.
//
// Both directions gather sums from *sources* at *targets*: keys at queries in the forward pass, and
// queries at keys in the backward pass. Sources near a target are weighted one by one. All others
// have w = 0, and come from running sums over the *granules* before and after a window.
#pragma once

#include "core/call.h"

namespace attention_grid {

enum class AftForm : uint8_t { simple, band, dense, kernel };

/// The tokens [begin, end).
struct Tokens {
  int32_t begin = 0;
  int32_t end = 0;

  AG_INLINE int32_t count() const { return end - begin; }
  AG_INLINE Tokens within(Tokens other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
};

/// How far the sources with a weight lie from a target, and on which sides there are any sources.
struct AftReach {
  int32_t before = 0;
  int32_t after = 0;
  bool sees_before = true;
  bool sees_after = true;

  AG_INLINE Tokens around(Tokens targets) const {
    return {targets.begin - before, targets.end + after};
  }
};

/// Where a pair's weight is kept, if it has one.
struct AftPlace {
  bool near;
  int32_t row;
  int32_t column;
};

struct AftProblem {
  // On the axes batch, row (the token) and column.
  Strided q;
  Strided k;
  Strided v;
  Strided out;
  Strided key_mask;

  /// A query's softmax is exp(logit - row_max) * scale. As one number, a huge maximum would hide
  /// the scale.
  Strided row_max;
  Strided scale;

  Strided weights;
  Extents weight_extents;

  AftForm form = AftForm::simple;
  bool causal = false;
  int64_t batch = 0;
  int32_t length = 0;
  int32_t channels = 0;
  int32_t head_dim = 1;  ///< How many channels share a column of k.

  int32_t line = 0;    ///< The tokens in a line of an image. A sequence is one line.
  int32_t lines = 0;   ///< Weights cover this many lines on either side of a query,
  int32_t left = 0;    ///< this many keys before it in each of them,
  int32_t right = 0;   ///< and this many after.
  int32_t origin = 0;  ///< The column of a band or kernel for j = t.

  /// Whether all queries have the same softmax.
  AG_INLINE bool uniform() const { return form == AftForm::simple && !causal; }

  AG_INLINE bool hides(int64_t b, int32_t j) const { return key_mask && !key_mask.flag(b, 0, j); }

  /// Within a line.
  AG_INLINE AftReach reach(bool backward) const {
    return backward ? AftReach{right, left, !causal, true} : AftReach{left, right, true, !causal};
  }

  /// Whole granules that hold every source which the targets do not all see with w = 0.
  AG_INLINE Tokens window(Tokens targets, bool backward, int32_t granule) const {
    if (uniform()) return {};
    const Tokens near = reach(backward).around(targets);
    return {greater(near.begin - lines * line, 0) / granule * granule,
            lesser(round_up(near.end + lines * line, granule), length)};
  }

  /// For a key that the causal rule lets the query see.
  AG_INLINE AftPlace place(int32_t t, int32_t j) const {
    if (form == AftForm::dense) return {true, t, j};
    const int32_t down = line == length ? 0 : j / line - t / line;
    const int32_t across = j - t - down * line;
    const bool near = form != AftForm::simple && -left <= across && across <= right &&
                      -lines <= down && down <= lines;
    const auto middle = static_cast<int32_t>(weight_extents.rows / 2);
    return {near, form == AftForm::kernel ? middle + down : t, origin + across};
  }
};

struct AftResults {
  Strided out;
  Strided q;
  Strided k;
  Strided v;
  Strided weights;
};

/// The rows of a decoding state: the sums over the far keys, the last `left` keys and values, and
/// the rests that rounding dropped from the sums.
struct AftStates {
  static constexpr int32_t kSumRows = 3;
  static constexpr int32_t kRestRows = 2;

  Strided state;
  Strided next;
};

/// No size of the problem is 0, but for the length in decoding.
struct AftKernels {
  void (*forward)(const AftProblem&, Call&);
  void (*backward)(const AftProblem&, const AftResults&, Call&);
  void (*decode)(const AftProblem&, const AftStates&, Call&);
};

}  // namespace attention_grid
