// Bodies that fill the tables of a Layout, and the weights of the joint softmax.
#pragma once

#include <cmath>

#include "hierarchical/ops.h"
#include "portable/chunk.h"

namespace attention_grid::hierarchical {

struct FindOrigin {
  Layout layout;

  AG_INLINE void operator()(int64_t /*row*/, int64_t b) const {
    layout.origins[b] = first_true(layout.mask, b, layout.pyramid.length);
  }
};

template <class Real>
struct CountLevel {
  Layout layout;
  int32_t level;

  AG_INLINE void operator()(int64_t b, int64_t index) const {
    const Pyramid& pyramid = layout.pyramid;
    const auto entry = [&](int32_t of, int64_t i) {
      return layout.means.at<Real>(b, 0,
                                   layout.entry(b, pyramid.starts[of] + static_cast<int32_t>(i)));
    };
    Real count = 0;
    if (level == 0) {
      const int32_t row = layout.row_of(b, static_cast<int32_t>(index));
      count = !layout.mask || layout.mask.flag(b, 0, 0, row) ? 1 : 0;
    } else {
      const int64_t end = lesser<int64_t>(2 * index + 2, pyramid.size(level - 1));
      for (int64_t i = 2 * index; i < end; ++i) count += entry(level - 1, i)[kCount];
      for (int64_t i = 2 * index; i < end; ++i) {
        entry(level - 1, i)[kUp] = count == 0 ? 0 : entry(level - 1, i)[kCount] / count;
      }
    }
    entry(level, index)[kOwn] = count == 0 ? 0 : 1;
    entry(level, index)[kUp] = 0;
    entry(level, index)[kCount] = count;
  }
};

template <class Real>
AG_INLINE Real count_of(const Layout& layout, int64_t b, int32_t node) {
  return node == kNoNode ? 0 : *layout.means.at<Real>(b, 0, layout.entry(b, node), kCount);
}

template <class Real>
struct WriteBias {
  Layout layout;

  AG_INLINE void operator()(int64_t b, int64_t slot) const {
    const Real count =
        count_of<Real>(layout, b, layout.pyramid.node_in(static_cast<int32_t>(slot)));
    *layout.bias.at<Real>(b, 0, 0, slot) = count == 0 ? -INFINITY : std::log(count);
  }
};

template <class Real>
struct WriteSpans {
  Layout layout;
  bool of_tokens;

  AG_INLINE void operator()(int64_t b, int64_t query) const {
    const Pyramid& pyramid = layout.pyramid;
    const auto slot = static_cast<int32_t>(query);
    const int32_t first = pyramid.causal ? pyramid.length - layout.queries : 0;
    const int32_t node = pyramid.causal || of_tokens
                             ? greater(first + slot - layout.origin(b), kNoNode)
                             : pyramid.node_in(slot);
    RowSpans spans = count_of<Real>(layout, b, node) == 0 ? RowSpans{} : pyramid.spans_of(node);
    if (!pyramid.causal && !spans.near.empty()) {
      const int32_t shift = of_tokens ? layout.origin(b) : -pyramid.starts[1];
      spans.near = {spans.near.begin + shift,
                    lesser(spans.near.end + shift, of_tokens ? pyramid.length : pyramid.slots)};
    }
    (of_tokens ? layout.token_spans : layout.spans).at(b, 0)[query] = spans;
  }
};

/// Hides padding among the tokens themselves.
template <class Real>
struct WriteTokenBias {
  Layout layout;

  AG_INLINE void operator()(int64_t b, int64_t row) const {
    *layout.token_bias.at<Real>(b, 0, 0, row) =
        !layout.mask || layout.mask.flag(b, 0, 0, row) ? 0 : -INFINITY;
  }
};

/// Joins each node's maximum and sum with those of its parent, which has been joined already.
template <class Real>
struct ShareLevel {
  Layout layout;
  int32_t level;
  int32_t heads;
  Strided stats;
  Real unit;
  Strided weights;

  AG_INLINE void operator()(int64_t row, int64_t index) const {
    const Pyramid& pyramid = layout.pyramid;
    const int64_t b = row / heads;
    const int64_t h = row % heads;
    const auto own_node = static_cast<int32_t>(pyramid.starts[level] + index);
    const int32_t node = layout.entry(b, own_node);
    const int64_t parent = pyramid.starts[level + 1] + index / 2;
    const bool inherits = level + 1 < pyramid.levels && count_of<Real>(layout, b, own_node) != 0;
    const Real sums[2] = {*stats.at<Real>(b, h, node, 1),
                          inherits ? *stats.at<Real>(b, h, parent, 1) : 0};
    const Real tops[2] = {sums[0] == 0 ? -INFINITY : *stats.at<Real>(b, h, node, 0),
                          sums[1] == 0 ? -INFINITY : *stats.at<Real>(b, h, parent, 0)};
    const Real top = greater(tops[0], tops[1]);
    const Real own = tops[0] == top ? sums[0] : sums[0] * std::exp((tops[0] - top) * unit);
    const Real up = tops[1] == top ? sums[1] : sums[1] * std::exp((tops[1] - top) * unit);
    *stats.at<Real>(b, h, node, 0) = top;
    *stats.at<Real>(b, h, node, 1) = own + up;
    *weights.at<Real>(b, h, node, kOwn) = own == 0 ? 0 : own / (own + up);
    *weights.at<Real>(b, h, node, kUp) = up == 0 ? 0 : up / (own + up);
  }
};

template <DType kDType>
struct NegativeDot {
  Strided first;
  Strided second;
  Extents extents;
  Strided dots;

  AG_INLINE void operator()(int64_t row, int64_t i) const {
    using Real = RealFor<kDType>;
    constexpr int kChains = 8;
    const int64_t b = row / extents.heads;
    const int64_t h = row % extents.heads;
    const auto term = [&](int64_t c) {
      return load_real<Real>({first.data, kDType}, first.offset(b, h, i, c)) *
             load_real<Real>({second.data, kDType}, second.offset(b, h, i, c));
    };
    Real sums[kChains] = {};
    int64_t c = 0;
    for (; c + kChains <= extents.columns; c += kChains) {
      for (int n = 0; n < kChains; ++n) sums[n] += term(c + n);
    }
    Real total = 0;
    for (; c < extents.columns; ++c) total += term(c);
    for (const Real sum : sums) total += sum;
    *dots.at<Real>(b, h, i) = -total;
  }
};

}  // namespace attention_grid::hierarchical
