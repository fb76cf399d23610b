// Moves rows between tokens, nodes and slots, with a thread for each chunk of a row.
#include "backend/cuda/common/across_lanes.h"
#include "backend/cuda/common/elements.h"
#include "backend/cuda/hierarchical/layout.h"
#include "backend/cuda/runtime.h"
#include "core/scratch.h"

namespace attention_grid::cuda::hierarchical {
namespace {

struct Move {
  Layout layout;
  Transfer transfer;
  Strided nodes;  ///< Rows for the nodes above level 0. They may be the slots themselves.
  int32_t level;
  int32_t rows;  ///< That are written, in each head.
};

/// A thread's chunk of row `index` of a Move: a weighted sum of other rows.
struct Mix {
  struct Row {
    const Strided& tensor;
    int32_t index;
  };

  AG_DEVICE Mix(const Move& move, int64_t thread) : m(move), b(thread) {
    column = take_axis(b, ceil_div(m.transfer.width, +kChunk)) * kChunk;
    index = take_axis(b, m.rows);
    h = take_axis(b, m.transfer.heads);
  }

  AG_DEVICE float weight(int32_t node, int which) const {
    return *m.transfer.weights.at<float>(b, h, m.layout.entry(b, node), which);
  }

  AG_DEVICE Row slot(int32_t number) const { return {m.transfer.slots, number}; }

  AG_DEVICE Row node(int32_t number) const {
    const int32_t first_pooled = m.layout.pyramid.starts[1];
    if (number >= first_pooled) return {m.nodes, number - first_pooled};
    return {m.transfer.tokens, m.layout.row_of(b, number)};
  }

  /// A row whose weight is 0 is not read, since padding may hold NaN.
  AG_DEVICE void add(float factor, Row row) {
    if (factor == 0) return;
    float values[kChunk];
    load_chunk(row.tensor, row.tensor.offset(b, h, row.index, column), m.transfer.width - column,
               values);
    AG_UNROLL
    for (int i = 0; i < kChunk; ++i) sums[i] = fmaf(factor, values[i], sums[i]);
  }

  AG_DEVICE void write(Row row) const {
    store_chunk(row.tensor, row.tensor.offset(b, h, row.index, column), m.transfer.width - column,
                sums);
  }

  const Move& m;
  int64_t b;
  int32_t h;
  int32_t index;
  int32_t column;
  float sums[kChunk] = {};
};

/// For each node of a level above 0.
struct PoolLevel : Move {
  AG_DEVICE void operator()(int64_t thread) const {
    const Pyramid& pyramid = layout.pyramid;
    Mix mix(*this, thread);
    AG_UNROLL
    for (int side = 0; side < 2; ++side) {
      if (2 * mix.index + side >= pyramid.size(level - 1)) break;
      const int32_t child = pyramid.starts[level - 1] + 2 * mix.index + side;
      mix.add(mix.weight(child, kUp), mix.node(child));
    }
    mix.write(mix.node(pyramid.starts[level] + mix.index));
  }
};

struct FillSlot : Move {
  AG_DEVICE void operator()(int64_t thread) const {
    Mix mix(*this, thread);
    const int32_t node = layout.pyramid.node_in(mix.index);
    const bool pooled = node >= layout.pyramid.length;
    if (pooled && nodes.data == transfer.slots.data) return;
    if (pooled || (node != kNoNode && mix.weight(node, kOwn) != 0)) mix.add(1, mix.node(node));
    mix.write(mix.slot(mix.index));
  }
};

/// For each node of a level, after the level above it.
struct SpreadLevel : Move {
  AG_DEVICE void operator()(int64_t thread) const {
    const Pyramid& pyramid = layout.pyramid;
    Mix mix(*this, thread);
    const int32_t node = pyramid.starts[level] + mix.index;
    const float own = mix.weight(node, kOwn);
    pyramid.for_each_slot(level, mix.index, [&](int32_t slot) {
      mix.add(own, slot < 0 ? mix.node(node) : mix.slot(slot));
    });
    mix.add(mix.weight(node, kUp), mix.node(pyramid.starts[level + 1] + mix.index / 2));
    mix.write(mix.node(node));
  }
};

struct NegativeDot {
  static constexpr int kLanes = 8;

  Strided first;
  Strided second;
  Extents extents;
  Strided dots;

  AG_DEVICE void operator()(int64_t thread) const {
    const auto lane = static_cast<int32_t>(thread % kLanes);
    const bool exists = thread / kLanes < extents.row_count();
    int64_t b = exists ? thread / kLanes : 0;
    const int32_t row = take_axis(b, extents.rows);
    const int32_t h = take_axis(b, extents.heads);
    const float dot = sum_across(
        kLanes, dot_of_chunks(first, first.offset(b, h, row), second, second.offset(b, h, row),
                              static_cast<int32_t>(extents.columns), lane, kLanes));
    if (exists && lane == 0) *dots.at<float>(b, h, row) = -dot;
  }
};

Strided rows_for_nodes(const Layout& layout, const Transfer& transfer, Call& call) {
  const Pyramid& pyramid = layout.pyramid;
  if (!pyramid.causal && transfer.slots.dtype == DType::f32) return transfer.slots;
  return allocate_tensor(
      DType::f32,
      {layout.batch, transfer.heads, pyramid.nodes() - pyramid.starts[1], transfer.width}, call);
}

template <class Body>
void run(const Move& m, const Call& call) {
  for_each(m.layout.batch * m.transfer.heads * m.rows * ceil_div(m.transfer.width, +kChunk), call,
           Body{m});
}

}  // namespace

void pool(const Layout& layout, const Transfer& transfer, Call& call) {
  const Call::Scope scope(call);
  const Strided nodes = rows_for_nodes(layout, transfer, call);
  for (int32_t level = 1; level < layout.pyramid.levels; ++level) {
    run<PoolLevel>({layout, transfer, nodes, level, layout.pyramid.size(level)}, call);
  }
  run<FillSlot>({layout, transfer, nodes, 0, layout.pyramid.slots}, call);
}

void spread(const Layout& layout, const Transfer& transfer, Call& call) {
  const Call::Scope scope(call);
  const Strided nodes = rows_for_nodes(layout, transfer, call);
  for (int32_t level = layout.pyramid.levels - 1; level >= 0; --level) {
    run<SpreadLevel>({layout, transfer, nodes, level, layout.pyramid.size(level)}, call);
  }
}

void negative_dots(const Strided& a, const Strided& b, Extents extents, const Strided& dots,
                   const Call& call) {
  for_each(round_up<int64_t>(extents.row_count() * NegativeDot::kLanes, 32), call,
           NegativeDot{a, b, extents, dots});
}

}  // namespace attention_grid::cuda::hierarchical
