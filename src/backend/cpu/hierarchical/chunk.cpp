#include "backend/cpu/hierarchical/chunk.h"

#include "backend/cpu/simd/math.h"
#include "core/team.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

AG_INLINE void mix(Real* to, Real x, const Real* a, Real y, const Real* b, int width) {
  mix_rows(to, x, x == 0 ? kZeros.data : a, y, y == 0 ? kZeros.data : b, width);
}

/// Calls `body(parent, child)` for each node above level 0, from the bottom up. A node's children
/// are `child` and the next. The nodes that only align a level have no children, and get -1.
AG_INLINE void for_each_parent(const Nodes& nodes, const auto& body) {
  const Pyramid& shape = nodes.shape;
  for (int level = 1; level <= shape.levels; ++level) {
    const int first = shape.starts[level];
    const int end = level < shape.levels ? shape.starts[level + 1] : nodes.size();
    const int parents = shape.size(level);
    for (int i = 0; first + i < end; ++i) {
      body(first + i, i < parents ? shape.starts[level - 1] + 2 * i : -1);
    }
  }
}

}  // namespace

Pyramid chunk_shape(const Pyramid& whole, int tokens) {
  const int most = whole.causal ? lesser(whole.levels, hierarchical::kNearLevels) : whole.levels;
  int levels = 1;
  while (levels < most && whole.block << levels < tokens) ++levels;
  return {whole.block << levels, whole.block, whole.causal};
}

Nodes::Nodes(Arena& arena, const Pyramid& pyramid)
    : shape(pyramid), counts(arena.take<Real>(size())), shares(arena.take<Real>(size())) {}

void Nodes::count(int length) {
  for (int node = length; node < size(); ++node) counts[node] = shares[node] = 0;
  for_each_parent(*this, [own = counts, parts = shares](int parent, int child) {
    if (child < 0) return;
    const Real total = own[child] + own[child + 1];
    own[parent] = total;
    for (int i = child; i < child + 2; ++i) parts[i] = own[i] / greater<Real>(total, 1);
  });
}

void Nodes::pool(Tile tile, int width, const Real* weights) const {
  for_each_parent(*this, [=](int parent, int child) {
    if (child < 0) return fill(tile[parent], width, 0);
    mix(tile[parent], weights[child], tile[child], weights[child + 1], tile[child + 1], width);
  });
}

void Nodes::spread(Tile tile, int width, const Real* weights, const Real* own) const {
  for (int level = shape.levels - 1; level >= 0; --level) {
    const Tile parents = tile.from(shape.starts[level + 1]);
    const int first = shape.starts[level];
    for (int i = shape.size(level) - 1; i >= 0; --i) {
      const int node = first + i;
      mix(tile[node], own == nullptr ? 1 : own[node], tile[node], weights[node], parents[i / 2],
          width);
    }
  }
}

void write_biases(const Real* counts, Real* biases, int size) {
  Real count = 1;
  Real bias = 0;
  for (int i = 0; i < size; ++i) {
    if (counts[i] != count) {
      count = counts[i];
      bias = count == 0 ? -kInfinity : scalar_log(count);
    }
    biases[i] = bias;
  }
}

Sequence sequence_of_tokens(const HierarchicalProblem& problem, Call& call) {
  const int32_t length = problem.pyramid.length;
  if (!problem.mask) return {length, {}, nullptr, {}};
  auto* origins = call.allocate<int32_t>(problem.attention.batch);
  const FindOrigin find = {problem.mask, length, origins};
  for (int64_t b = 0; b < problem.attention.batch; ++b) find(TeamOfOne{}, b);
  return {length, problem.mask, origins, {}};
}

Chunk::Chunk(Arena& arena, const Pyramid& pyramid)
    : Nodes(arena, pyramid),
      rows(arena.take<int32_t>(pyramid.length)),
      offsets_(arena.take<int64_t>(pyramid.length)) {}

void Chunk::assign(const Sequence& sequence, const Site& at) {
  site = at;
  const int32_t first = at.index * shape.length;
  const int32_t start = first + (sequence.mask ? sequence.origins[at.b] : 0);
  length = lesser(shape.length, sequence.length - first);
  for (int i = 0; i < length; ++i) {
    const int32_t row = start + i - (start + i < sequence.length ? 0 : sequence.length);
    rows[i] = row;
    if (sequence.counts) {
      counts[i] = *sequence.counts.at<Real>(at.b, at.kv_head, row);
    } else {
      counts[i] = !sequence.mask || sequence.mask.flag(at.b, 0, 0, row) ? 1 : 0;
    }
  }
  count(length);
}

Rows Chunk::rows_in(const Strided& tensor, int32_t head, int width) const {
  const int64_t start = tensor.offset(site.b, head);
  const int64_t step = tensor.row;
  for (int i = 0; i < length; ++i) offsets_[i] = start + rows[i] * step;
  return {tensor, offsets_, length, width};
}

void Chunk::load(const Strided& tensor, int32_t head, int width, Tile to) const {
  load_rows(rows_in(tensor, head, width), to);
  fill(to[length], (shape.starts[1] - length) * to.stride, 0);
}

void Chunk::gather(const Strided& tensor, int32_t head, int width, const Real* weights,
                   Tile to) const {
  load(tensor, head, width, to);
  pool(to, width, weights);
}

void Chunk::scatter(Tile from, const Strided& tensor, int32_t head, int width) const {
  store_rows(from, rows_in(tensor, head, width));
}

}  // namespace attention_grid::cpu::AG_TARGET
