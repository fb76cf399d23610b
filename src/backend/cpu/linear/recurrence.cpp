// The arithmetic of a chunk.
#include "backend/cpu/linear/chunk.h"
#include "backend/cpu/tile/strips.h"

namespace attention_grid::cpu::AG_TARGET::linear {
namespace {

/// Tokens that go through the channels together.
constexpr int kTokens = 4;
static_assert(kChunk % kTokens == 0 && kChunk % kLanes == 0);

/// Decays the keys, one to a lane, from token to token, and takes their products with each token's
/// row of the `sources`. The lanes of later keys hold nothing of use.
template <int Sources>
void pair_up(const Chunk& chunk, const Tile (&sources)[Sources], const Tile (&results)[Sources]) {
  const int width = chunk.p.head_dim;
  for (int j = 0; j < chunk.count; j += kLanes) {
    const Tile keys = chunk.last_keys.from(0, j);
    for (int first = j - j % kTokens; first < chunk.count; first += kTokens) {
      const Tile factors = chunk.factors.from(first);
      Tile rows[Sources];
      AG_EACH(s, Sources) rows[s] = sources[s].from(first);
      Ints is_earlier[kTokens];
      AG_EACH(t, kTokens) {
        const int earlier = first + t < chunk.count ? first + t - j : 0;
        is_earlier[t] = first_lanes(earlier);
      }
      Vec sums[Sources][kTokens] = {};
      for (int d = 0; d < width; ++d) {
        Vec key = load(keys[d]);
        AG_EACH(t, kTokens) {
          key = is_earlier[t] ? key * factors[t][d] : key;
          AG_EACH(s, Sources) sums[s][t] = fma(key, splat(rows[s][t][d]), sums[s][t]);
        }
        store(keys[d], key);
      }
      AG_EACH(s, Sources) {
        AG_EACH(t, kTokens) {
          if (first + t < chunk.count) store(results[s][first + t] + j, sums[s][t]);
        }
      }
    }
  }
}

/// The sums over j, which find u by forward substitution.
template <bool kQueries, bool kDelta>
void substitute(const Chunk& chunk, Tile values, Tile results) {
  const int count = chunk.count;
  const Tile pairs = chunk.pairs;
  const Tile key_pairs = chunk.key_pairs();
  const auto scale = static_cast<Real>(chunk.p.scale);
  for_each_strip<4>(chunk.part.columns, [&]<int Vectors>(int column) {
    const Tile v = values.from(0, column);
    const Tile u = chunk.updates.from(0, column);
    const Tile outputs = chunk.outputs.from(0, column);
    for (int t = 0; t < count; ++t) {
      Vec out[Vectors] = {};
      Vec recalled[Vectors] = {};
      for (int j = 0; j < t; ++j) {
        AG_EACH(i, Vectors) {
          const Vec earlier = load(u[j] + i * kLanes);
          if (kQueries) out[i] = fma(splat(pairs[t][j]), earlier, out[i]);
          if (kDelta) recalled[i] = fma(splat(key_pairs[t][j]), earlier, recalled[i]);
        }
      }
      const Vec w = splat(chunk.read_factors[t]);
      AG_EACH(i, Vectors) {
        const int c = i * kLanes;
        Vec own = load(v[t] + c);
        if (kDelta) {
          own -= fma(load(outputs[count + t] + c), w, recalled[i]);
          if (!kQueries) store(v[t] + c, own);
          own *= chunk.betas[t];
        }
        store(u[t] + c, own);
        if (kQueries) {
          const Vec within = fma(splat(pairs[t][t]), own, out[i]);
          store(results[t] + column + c, fma(load(outputs[t] + c), w, within) * scale);
        }
      }
    }
  });
}

/// Adds a product to the decayed rows of a state, in one pass over them.
struct Decays {
  Tile from;
  const Real* factors;

  AG_INLINE static Vec step(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }

  AG_INLINE void finish(Tile to, int first, const auto& sums) const {
    store_block(sums, to, [&](const Real*, int row, int column, Vec sum) {
      return fma(load(from[first + row] + column), splat(factors[first + row]), sum);
    });
  }
};

}  // namespace

void Chunk::weigh_inputs(bool with_queries) {
  const int n = count;
  const bool with_keys = static_cast<bool>(p.beta);
  const int step = p.per_channel ? kLanes : 0;
  const Tile a = factors;
  const Tile q = queries;
  const Tile k = keys;
  const Tile to = weighted;
  Real* const w = last_factors;
  const int width = p.head_dim;
  fill(w, width, 1);
  for (int t = 0; t < n; ++t) {
    const Real* factor = a[t];
    for (int c = 0; c < width; c += kLanes, factor += step) {
      const Vec own = load(w + c) * load(factor);
      store(w + c, own);
      if (with_queries) store(to[t] + c, load(q[t] + c) * own);
      if (with_keys) store(to[n + t] + c, load(k[t] + c) * own);
    }
  }
}

void Chunk::weigh(bool with_queries) {
  transpose(keys, last_keys, count, p.head_dim);
  if (!p.per_channel) return weigh_by_head(with_queries);
  fill(read_factors, kChunk, 1);
  weigh_inputs(with_queries);
  if (with_queries && p.beta) return pair_up(*this, {queries, keys}, {pairs, key_pairs()});
  pair_up(*this, {with_queries ? queries : keys}, {with_queries ? pairs : key_pairs()});
}

/// One decay for all channels can be applied after the products.
void Chunk::weigh_by_head(bool with_queries) {
  const int n = count;
  const int width = p.head_dim;
  const int first = with_queries ? 0 : n;
  const int end = p.beta ? 2 * n : n;
  if (with_queries) multiply(by_rows(queries), last_keys, pairs, {n, n, width});
  if (p.beta) multiply(by_rows(keys), last_keys, key_pairs(), {n, n, width});
  for (int j = 0; j < n; j += kLanes) {
    const Tile own = pairs.from(0, j);
    const Tile last = last_keys.from(0, j);
    Vec w = splat(1);
    for (int t = j + 1; t < n; ++t) {
      w = first_lanes(t - j) ? w * load(factors[t]) : w;
      for (int row = first + t; row < end; row += n) store(own[row], load(own[row]) * w);
    }
    for (int d = 0; d < width; ++d) store(last[d], load(last[d]) * w);
  }
  Real w = 1;
  for (int t = 0; t < n; ++t) read_factors[t] = w *= factors[t][0];
  fill(last_factors, width, w);
}

/// Fills `outputs`. Both products take a strip of the state while it is in the first-level cache.
void Chunk::read_state(Tile state, bool with_queries) {
  constexpr int kStrip = kStripVectors * kLanes;
  for (int column = 0; column < part.columns; column += kStrip) {
    const auto read = [&](Tile rows, int first) {
      multiply(by_rows(p.per_channel ? weighted.from(first) : rows), state.from(0, column),
               outputs.from(first, column),
               {count, lesser(kStrip, part.columns - column), p.head_dim, &ahead});
    };
    if (p.beta) read(keys, count);
    if (with_queries) read(queries, 0);
  }
}

void Chunk::solve(Tile state, Tile values, Tile out) {
  read_state(state, true);
  p.beta ? substitute<true, true>(*this, values, out) : substitute<true, false>(*this, values, out);
}

Tile Chunk::solve_keys(Tile state, Tile values) {
  if (!p.beta) return values;
  read_state(state, false);
  substitute<false, true>(*this, values, {});
  return updates;
}

void Chunk::advance(Tile from, Tile written, Tile to) {
  for (int column = 0; column < part.columns; column += kStripVectors * kLanes) {
    const Operands<Decays> x = {by_rows(last_keys),
                                written.from(0, column),
                                to.from(0, column),
                                count,
                                &ahead,
                                {from.from(0, column), last_factors}};
    all_strips<kStripVectors>(x, p.head_dim, ceil_div(part.columns - column, kLanes));
  }
}

}  // namespace attention_grid::cpu::AG_TARGET::linear
