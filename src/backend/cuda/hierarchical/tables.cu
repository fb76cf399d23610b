// Fills the tables of a Layout, and the weights of the joint softmax.
#include <cmath>

#include "backend/cuda/hierarchical/layout.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/team.h"

namespace attention_grid::cuda::hierarchical {
namespace {

struct CountLevel {
  Layout layout;
  int32_t level;

  AG_DEVICE void operator()(int64_t b, int64_t index) const {
    const Pyramid& pyramid = layout.pyramid;
    const auto entry = [&](int32_t of, int64_t i) {
      return layout.means.at<float>(b, 0,
                                    layout.entry(b, pyramid.starts[of] + static_cast<int32_t>(i)));
    };
    float count = 0;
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

AG_DEVICE float count_of(const Layout& layout, int64_t b, int32_t node) {
  return node == kNoNode ? 0 : *layout.means.at<float>(b, 0, layout.entry(b, node), kCount);
}

struct WriteBias {
  Layout layout;

  AG_DEVICE void operator()(int64_t b, int64_t slot) const {
    const float count = count_of(layout, b, layout.pyramid.node_in(static_cast<int32_t>(slot)));
    *layout.bias.at<float>(b, 0, 0, slot) = count == 0 ? -INFINITY : std::log(count);
  }
};

struct WriteSpans {
  Layout layout;
  bool of_tokens;

  AG_DEVICE void operator()(int64_t b, int64_t query) const {
    const Pyramid& pyramid = layout.pyramid;
    const auto slot = static_cast<int32_t>(query);
    const int32_t first = pyramid.causal ? pyramid.length - layout.queries : 0;
    const int32_t node = pyramid.causal || of_tokens
                             ? greater(first + slot - layout.origin(b), kNoNode)
                             : pyramid.node_in(slot);
    RowSpans spans = count_of(layout, b, node) == 0 ? RowSpans{} : pyramid.spans_of(node);
    if (!pyramid.causal && !spans.near.empty()) {
      const int32_t shift = of_tokens ? layout.origin(b) : -pyramid.starts[1];
      spans.near = {spans.near.begin + shift,
                    lesser(spans.near.end + shift, of_tokens ? pyramid.length : pyramid.slots)};
    }
    (of_tokens ? layout.token_spans : layout.spans).at(b, 0)[query] = spans;
  }
};

/// Hides padding among the tokens themselves.
struct WriteTokenBias {
  Layout layout;

  AG_DEVICE void operator()(int64_t b, int64_t row) const {
    *layout.token_bias.at<float>(b, 0, 0, row) =
        !layout.mask || layout.mask.flag(b, 0, 0, row) ? 0 : -INFINITY;
  }
};

/// Joins each node's maximum and sum with those of its parent, which has been joined already.
struct ShareLevel {
  Layout layout;
  int32_t level;
  int32_t heads;
  Strided stats;
  float unit;
  Strided weights;

  AG_DEVICE void operator()(int64_t row, int64_t index) const {
    const Pyramid& pyramid = layout.pyramid;
    const int64_t b = row / heads;
    const int64_t h = row % heads;
    const auto own_node = static_cast<int32_t>(pyramid.starts[level] + index);
    const int32_t node = layout.entry(b, own_node);
    const int64_t parent = pyramid.starts[level + 1] + index / 2;
    const bool inherits = level + 1 < pyramid.levels && count_of(layout, b, own_node) != 0;
    const float sums[2] = {*stats.at<float>(b, h, node, 1),
                           inherits ? *stats.at<float>(b, h, parent, 1) : 0};
    const float row_maxes[2] = {sums[0] == 0 ? -INFINITY : *stats.at<float>(b, h, node, 0),
                                sums[1] == 0 ? -INFINITY : *stats.at<float>(b, h, parent, 0)};
    const float row_max = greater(row_maxes[0], row_maxes[1]);
    const float own =
        row_maxes[0] == row_max ? sums[0] : sums[0] * std::exp((row_maxes[0] - row_max) * unit);
    const float up =
        row_maxes[1] == row_max ? sums[1] : sums[1] * std::exp((row_maxes[1] - row_max) * unit);
    *stats.at<float>(b, h, node, 0) = row_max;
    *stats.at<float>(b, h, node, 1) = own + up;
    *weights.at<float>(b, h, node, kOwn) = own == 0 ? 0 : own / (own + up);
    *weights.at<float>(b, h, node, kUp) = up == 0 ? 0 : up / (own + up);
  }
};

}  // namespace

void prepare(const Layout& layout, const Call& call) {
  const Pyramid& pyramid = layout.pyramid;
  if (layout.mask) {
    for_each_team(layout.tables, pyramid.length, call,
                  FindOrigin{layout.mask, pyramid.length, layout.origins});
  }
  for (int32_t level = 0; level < pyramid.levels; ++level) {
    for_each_cell(layout.tables, pyramid.size(level), call, CountLevel{layout, level});
  }
  for_each_cell(layout.tables, pyramid.slots, call, WriteBias{layout});
  for_each_cell(layout.tables, layout.queries, call, WriteSpans{layout, false});
  if (pyramid.causal) return;
  for_each_cell(layout.tables, pyramid.length, call, WriteSpans{layout, true});
  for_each_cell(layout.tables, pyramid.length, call, WriteTokenBias{layout});
}

void share(const Layout& layout, int32_t heads, const Strided& stats, float unit,
           const Strided& weights, const Call& call) {
  for (int32_t level = layout.pyramid.levels - 1; level >= 0; --level) {
    for_each_cell(layout.batch * heads, layout.pyramid.size(level), call,
                  ShareLevel{layout, level, heads, stats, unit, weights});
  }
}

}  // namespace attention_grid::cuda::hierarchical
