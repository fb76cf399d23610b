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
        is_earlier[t] = lane_numbers() < static_cast<Real>(earlier);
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
      AG_EACH(s, Sources) { AG_EACH(t, kTokens) store(results[s][first + t] + j, sums[s][t]); }
    }
  }
}

/// The sums over j, which find u by forward substitution.
template <bool kQueries, bool kDelta>
void substitute(const Chunk& chunk, Tile values) {
  const int count = chunk.count;
  const Tile pairs = chunk.pairs;
  const Tile key_pairs = chunk.key_pairs();
  const auto scale = static_cast<Real>(chunk.p.scale);
  for_each_strip<4>(chunk.part.columns, [&]<int Vectors>(int column) {
    const Tile v = values.from(0, column);
    const Tile u = kDelta ? chunk.updates.from(0, column) : v;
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
      AG_EACH(i, Vectors) {
        const int c = i * kLanes;
        Vec own = load(v[t] + c);
        if (kDelta) {
          own = own - load(outputs[count + t] + c) - recalled[i];
          store(v[t] + c, own);
          own *= chunk.betas[t];
          store(u[t] + c, own);
        }
        if (kQueries) {
          const Vec within = fma(splat(pairs[t][t]), own, out[i]);
          store(outputs[t] + c, (load(outputs[t] + c) + within) * scale);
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

void Chunk::weigh(bool with_queries) {
  const int n = count;
  const bool with_keys = static_cast<bool>(p.beta);
  const Tile a = factors;
  const Tile from = inputs;
  const Tile to = weighted;
  for_each_strip<4>(p.head_dim, [&]<int Vectors>(int column) {
    Vec w[Vectors];
    AG_EACH(i, Vectors) w[i] = splat(1);
    for (int t = 0; t < n; ++t) {
      AG_EACH(i, Vectors) {
        const int c = column + i * kLanes;
        w[i] *= load(a[t] + c);
        if (with_queries) store(to[t] + c, load(from[t] + c) * w[i]);
        if (with_keys) store(to[n + t] + c, load(from[n + t] + c) * w[i]);
      }
    }
    AG_EACH(i, Vectors) store(last_factors + column + i * kLanes, w[i]);
  });
  transpose(keys(), last_keys, n, p.head_dim);
  if (with_queries && with_keys) return pair_up(*this, {inputs, keys()}, {pairs, key_pairs()});
  pair_up(*this, {with_queries ? inputs : keys()}, {with_queries ? pairs : key_pairs()});
}

Tile Chunk::solve(Tile state, Tile values, bool with_queries) {
  const int first = with_queries ? 0 : count;
  const int end = p.beta ? 2 * count : count;
  if (first == end) return values;
  multiply(by_rows(weighted.from(first)), state, outputs.from(first),
           {end - first, part.columns, p.head_dim, &ahead});
  if (!p.beta) {
    substitute<true, false>(*this, values);
    return values;
  }
  (with_queries ? substitute<true, true> : substitute<false, true>)(*this, values);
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
