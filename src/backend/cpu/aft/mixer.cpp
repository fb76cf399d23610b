#include "backend/cpu/aft/mixer.h"

#include "backend/cpu/tile/rows.h"

namespace attention_grid::cpu::AG_TARGET::aft {
namespace {

// A product covers the union of its rows' bands, so a narrow band takes one register block of rows.
constexpr int32_t kNarrowStrip = 6;
constexpr int32_t kWideStrip = 66;
constexpr int32_t kDepth = 192;

// The sources of a wide band meet all targets this many at a time, from the second-level cache.
constexpr int32_t kWideRows = 96;

/// kVectors vectors that move along the tokens together.
struct Running {
  Vec lanes[kVectors] = {};

  AG_INLINE void add(const Real* from) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) lanes[v] += load(from + v * kLanes);
  }
  AG_INLINE void write(Real* to, bool adds) const {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      store(to + v * kLanes, adds ? load(to + v * kLanes) + lanes[v] : lanes[v]);
    }
  }
};

/// Sets the sums of each `step` tokens of `all` to `base` plus the sources out of their common
/// reach. `sums` may have only some of those tokens.
void add_far(Run sources, Run sums, Tokens all, int columns, AftReach reach, int32_t step,
             const Real* base) {
  for (int c = 0; c < columns; c += kVectors * kLanes) {
    Running before;
    before.add(base + c);
    int32_t j = sources.tokens.begin;
    for (int32_t i = all.begin; i < all.end; i += step) {
      const int32_t end = reach.sees_before ? i - reach.before : 0;
      for (; j < lesser(end, sources.tokens.end); ++j) before.add(sources[j] + c);
      const Tokens rows = sums.tokens.within({i, i + step});
      for (int32_t row = rows.begin; row < rows.end; ++row) before.write(sums[row] + c, false);
    }
    if (!reach.sees_after) continue;
    Running after;
    j = sources.tokens.end;
    for (int32_t i = all.begin + (all.count() - 1) / step * step; i >= all.begin; i -= step) {
      const int32_t last = lesser(i + step, all.end);
      while (j > greater(last + reach.after, sources.tokens.begin)) {
        after.add(sources[--j] + c);
      }
      if (j == sources.tokens.end) continue;
      const Tokens rows = sums.tokens.within({i, last});
      for (int32_t row = rows.begin; row < rows.end; ++row) after.write(sums[row] + c, true);
    }
  }
}

}  // namespace

void exponentiate(Real* weights, int64_t count) {
  const Exponential exp;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec w = load(weights + i);
    store(weights + i, w > kMostWeight ? splat(kInfinity) : exp(w));
  }
}

BandMixer::BandMixer(Arena& arena, const Tiling& tiling) : tiling_(tiling) {
  const int32_t band = tiling.p.left + tiling.p.right + 1;
  const int32_t targets = ceil_div(tiling.chunk, tiling.parts);
  const int32_t queries = tiling.backward ? tiling.most_tokens : targets;
  const int32_t keys = tiling.backward ? targets : tiling.most_tokens;
  const bool full = tiling.whole && tiling.chunks > 1;
  wide_ = band > 2 * kDepth || full;
  strip_ = full ? tiling.chunk : (wide_ ? kWideStrip : kNarrowStrip);
  margin_ = greater(strip_, tiling.backward ? kPanel : 0);
  step_ = tile_stride(lesser(keys, band + 2 * margin_));
  const int64_t room = queries * step_ + keys + kLanes;
  weights_ = arena.take<Real>(room);
  gradient_ = arena.take<Real>(tiling.backward ? room : 0);
  transposed_ =
      arena.panel(tiling.backward ? 2 * tiling.width * (wide_ ? ceil_div(keys, kPanel) : 1) : 0);
}

void BandMixer::prepare(int64_t b, Tokens queries, Tokens keys) {
  const AftProblem& p = tiling_.p;
  if (p.weight_extents.batch == 1) b = 0;
  if (b == b_ && queries.begin == queries_.begin && keys.begin == keys_.begin) return;
  b_ = b;
  queries_ = queries;
  keys_ = keys;
  fill(weights_, size(), 0);
  for (int32_t t = queries.begin; t < queries.end; ++t) {
    const Tokens band = keys_of(t, 0);
    if (p.weights && band.count() > 0) {
      const Real* from = p.weights.at<Real>(b, 0, t, p.place(t, band.begin).column);
      Real* to = weights_ + index(t, band.begin);
      if (p.weights.column == 1) {
        __builtin_memcpy(to, from, band.count() * sizeof(Real));
      } else {
        for (int32_t i = 0; i < band.count(); ++i) to[i] = from[i * p.weights.column];
      }
    }
    const Tokens later = keys_of(t, margin_).within({t + 1, p.causal ? p.length : 0});
    for (int32_t j = later.begin; j < later.end; ++j) weights_[index(t, j)] = -kInfinity;
  }
  exponentiate(weights_, size());
}

void BandMixer::mix(Block block, Run sources, Run sums, const Real* base) {
  const bool backward = tiling_.backward;
  const int columns = 2 * tiling_.width;
  // A part of a chunk keeps the chunk's strips, and with them the order of its sums.
  const Tokens chunk = tiling_.chunk_with(sums.tokens.begin);
  const Tokens strips =
      chunk.within({sums.tokens.begin - (sums.tokens.begin - chunk.begin) % strip_,
                    chunk.begin + round_up(sums.tokens.end - chunk.begin, strip_)});
  const Tokens reached = sources.tokens.within(tiling_.reach.around(strips));
  prepare(block.b, backward ? reached : sums.tokens, backward ? sums.tokens : reached);
  add_far(sources, sums, strips, columns, tiling_.reach, strip_, base);
  const int32_t depth = wide_ ? kDepth : sources.tokens.count();
  for (int32_t first = sources.tokens.begin; first < sources.tokens.end; first += depth) {
    const Tokens piece = sources.tokens.within({first, first + depth});
    for (int32_t start = strips.begin; start < strips.end; start += strip_) {
      const Tokens rows = strips.within({start, start + strip_});
      const Run strip = sums.within(rows);
      const int32_t i = strip.tokens.begin;
      const Tokens near = piece.within(tiling_.reach.around(rows));
      if (near.count() <= 0) continue;
      multiply_add(backward ? Broadcast{weights_ + index(near.begin, i), 1, step_}
                            : Broadcast{weights_ + index(i, near.begin), step_, 1},
                   sources.within(near).tile, strip.tile,
                   {strip.tokens.count(), columns, near.count()});
    }
  }
}

void BandMixer::correlate(Block block, Run sources, Run factors) {
  if (!correlating_) fill(gradient_, size(), 0);
  correlating_ = true;
  const int width = tiling_.width;
  // The halves of a full block lie side by side, and are one product if their panel is small.
  const int depth = block.channels == width && width <= 128 ? 2 * width : block.channels;
  const int32_t rows = wide_ ? kWideRows : sources.tokens.count();
  for (int32_t first = sources.tokens.begin; first < sources.tokens.end; first += rows) {
    for (int32_t j = keys_.begin; j < keys_.end; j += kPanel) {
      const Run keys = factors.within({j, j + kPanel});
      const Tile panel = transposed_.from(wide_ ? (j - keys_.begin) / kPanel * 2 * width : 0);
      if (first == sources.tokens.begin)
        transpose(keys.tile, panel, keys.tokens.count(), 2 * width);
      const Run near =
          sources.within({first, first + rows}).within(tiling_.reach.around(keys.tokens));
      for (int c = 0; near.tokens.count() > 0 && c < 2 * width; c += greater(depth, width)) {
        multiply_add(by_rows(near.tile.from(0, c)), panel.from(c),
                     {gradient_ + index(near.tokens.begin, j), step_},
                     {near.tokens.count(), keys.tokens.count(), depth});
      }
    }
  }
}

void BandMixer::flush(const Strided& slab) {
  correlating_ = false;
  for (int32_t t = queries_.begin; t < queries_.end; ++t) {
    const Tokens band = keys_of(t, 0);
    if (band.count() <= 0) continue;
    Real* to = slab.at<Real>(b_, 0, t, tiling_.p.place(t, band.begin).column);
    const Real* weights = weights_ + index(t, band.begin);
    const Real* gradient = gradient_ + index(t, band.begin);
    int32_t i = 0;
    for (; slab.column == 1 && i + kLanes <= band.count(); i += kLanes) {
      store(to + i, load(to + i) + weight_gradient(load(weights + i), load(gradient + i)));
    }
    for (; i < band.count(); ++i) to[i * slab.column] += weight_gradient(weights[i], gradient[i]);
  }
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
