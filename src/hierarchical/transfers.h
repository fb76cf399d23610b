// Bodies that move rows between tokens, nodes and slots. A row whose weight is 0 is never read,
// since padding may hold NaN.
#pragma once

#include "hierarchical/ops.h"
#include "portable/chunk.h"

namespace attention_grid::hierarchical {

/// One row of a tensor of a known dtype.
template <DType kDType>
struct Row {
  using Real = RealFor<kDType>;

  AG_INLINE Row(const Strided& tensor, int64_t b, int64_t h, int64_t i)
      : data(static_cast<uint8_t*>(tensor.data) + tensor.offset(b, h, i) * size_of(kDType)),
        step(tensor.column) {}

  AG_INLINE Real operator[](int64_t c) const { return load_real<Real>({data, kDType}, c * step); }
  AG_INLINE void set(int64_t c, Real x) const { store_real<Real>({data, kDType}, c * step, x); }

  void* data;
  int64_t step;
};

/// What the bodies share. A call takes a whole row on the host, and one element on a GPU.
template <DType kDType, bool kOnHost>
struct Mover {
  using Real = RealFor<kDType>;
  using Given = Row<kDType>;
  using Kept = Row<kDType == DType::f64 ? DType::f64 : DType::f32>;

  struct Place {
    int64_t b;
    int64_t h;
    int32_t index;
    int32_t begin;
    int32_t end;
  };

  int64_t columns(int64_t rows) const { return kOnHost ? rows : rows * transfer.width; }

  AG_INLINE Place place(int64_t row, int64_t column) const {
    const auto index = static_cast<int32_t>(kOnHost ? column : column / transfer.width);
    const auto begin = static_cast<int32_t>(kOnHost ? 0 : column % transfer.width);
    return {row / transfer.heads, row % transfer.heads, index, begin,
            kOnHost ? transfer.width : begin + 1};
  }

  AG_INLINE Real weight(const Place& p, int32_t node, int which) const {
    return *transfer.weights.template at<Real>(p.b, p.h, layout.entry(p.b, node), which);
  }
  AG_INLINE Given token(const Place& p, int32_t t) const {
    return {transfer.tokens, p.b, p.h, layout.row_of(p.b, t)};
  }
  AG_INLINE Given slot(const Place& p, int32_t s) const { return {transfer.slots, p.b, p.h, s}; }
  AG_INLINE Kept pooled(const Place& p, int32_t node) const {
    return {nodes, p.b, p.h, node - layout.pyramid.starts[1]};
  }

  /// to = x * a + y * b, where `a` and `b` make the rows.
  template <class To, class A, class B>
  AG_INLINE static void mix(const Place& p, To to, Real x, const A& a, Real y, const B& b) {
    if (x != 0 && y != 0) {
      const auto first = a();
      const auto second = b();
      for (int64_t c = p.begin; c < p.end; ++c) to.set(c, x * first[c] + y * second[c]);
    } else if (x != 0) {
      scale(p, to, x, a());
    } else if (y != 0) {
      scale(p, to, y, b());
    } else {
      for (int64_t c = p.begin; c < p.end; ++c) to.set(c, 0);
    }
  }

  template <class To, class From>
  AG_INLINE static void scale(const Place& p, To to, Real x, From from) {
    for (int64_t c = p.begin; c < p.end; ++c) to.set(c, x * from[c]);
  }

  Layout layout;
  Transfer transfer;
  Strided nodes;  ///< Rows for the nodes above level 0. They may be the slots themselves.
};

/// For each node of a level above 0.
template <class M>
struct PoolLevel {
  M m;
  int32_t level;

  AG_INLINE void operator()(int64_t row, int64_t column) const {
    const Pyramid& pyramid = m.layout.pyramid;
    const auto p = m.place(row, column);
    const int32_t child = pyramid.starts[level - 1] + 2 * p.index;
    const auto x = m.weight(p, child, kUp);
    const auto y = 2 * p.index + 1 < pyramid.size(level - 1) ? m.weight(p, child + 1, kUp) : 0;
    const auto to = m.pooled(p, pyramid.starts[level] + p.index);
    if (level == 1) {
      M::mix(
          p, to, x, [&] { return m.token(p, child); }, y, [&] { return m.token(p, child + 1); });
    } else {
      M::mix(
          p, to, x, [&] { return m.pooled(p, child); }, y, [&] { return m.pooled(p, child + 1); });
    }
  }
};

template <class M>
struct FillSlot {
  M m;

  AG_INLINE void operator()(int64_t row, int64_t column) const {
    const auto p = m.place(row, column);
    const int32_t node = m.layout.pyramid.node_in(p.index);
    const auto to = m.slot(p, p.index);
    if (node == kNoNode || (node < m.layout.pyramid.length && m.weight(p, node, kOwn) == 0)) {
      for (int64_t c = p.begin; c < p.end; ++c) to.set(c, 0);
    } else if (node < m.layout.pyramid.length) {
      M::scale(p, to, 1, m.token(p, node));
    } else if (m.nodes.data != m.transfer.slots.data) {
      M::scale(p, to, 1, m.pooled(p, node));
    }
  }
};

/// For each node of a level, after the level above it.
template <class M>
struct SpreadLevel {
  M m;
  int32_t level;

  AG_INLINE void operator()(int64_t row, int64_t column) const {
    const Pyramid& pyramid = m.layout.pyramid;
    const auto p = m.place(row, column);
    const int32_t node = pyramid.starts[level] + p.index;
    const auto own = m.weight(p, node, kOwn);
    const auto up = m.weight(p, node, kUp);
    const auto parent = [&] { return m.pooled(p, pyramid.starts[level + 1] + p.index / 2); };
    const auto itself = [&] { return m.pooled(p, node); };
    bool started = false;
    pyramid.for_each_slot(level, p.index, [&](int32_t slot) {
      const auto given = [&] { return slot < 0 ? m.token(p, node) : m.slot(p, slot); };
      if (level == 0) {
        M::mix(p, m.token(p, node), own, given, up, parent);
      } else if (started) {
        M::mix(p, itself(), own, given, 1, itself);
      } else {
        M::mix(p, itself(), own, given, up, parent);
      }
      started = true;
    });
    if (!started) M::mix(p, itself(), 0, parent, up, parent);
  }
};

}  // namespace attention_grid::hierarchical
