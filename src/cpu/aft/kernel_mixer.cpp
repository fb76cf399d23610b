#include "cpu/aft/mixer.h"

namespace attention_grid::cpu::AG_TARGET::aft {
namespace {

// The loops over channels are outside these two, so that their rows stay in the first-level cache.

/// Adds `far`, and `taps` neighbouring sources times their weights, to kVectors vectors of a
/// target.
AG_INLINE void convolve(Tile weights, Tile sources, int taps, int width, const Real* far,
                        Real* target) {
  Vec x[kVectors];
  Vec y[kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    x[v] = load(target + v * kLanes) + load(far + v * kLanes);
    y[v] = load(target + width + v * kLanes) + load(far + width + v * kLanes);
  }
  for (int tap = 0; tap < taps; ++tap) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Vec factor = in_register(load(weights[tap] + v * kLanes));
      x[v] = fma(factor, load(sources[tap] + v * kLanes), x[v]);
      y[v] = fma(factor, load(sources[tap] + width + v * kLanes), y[v]);
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    store(target + v * kLanes, x[v]);
    store(target + width + v * kLanes, y[v]);
  }
}

/// Adds the products of `count` rows of `a` and `b`, both halves, to kVectors vectors of a tap.
AG_INLINE void add_products(Tile a, Tile b, int count, int width, Real* tap) {
  Vec x[kVectors] = {};
  Vec y[kVectors] = {};
  for (int row = 0; row < count; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      x[v] = fma(load(a[row] + v * kLanes), load(b[row] + v * kLanes), x[v]);
      y[v] = fma(load(a[row] + width + v * kLanes), load(b[row] + width + v * kLanes), y[v]);
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v)
    store(tap + v * kLanes, load(tap + v * kLanes) + (x[v] + y[v]));
}

}  // namespace

KernelMixer::KernelMixer(Arena& arena, const Tiling& tiling)
    : tiling_(tiling),
      across_(tiling.p.left + tiling.p.right + 1),
      taps_(int64_t{across_} * (2 * tiling.p.lines + 1)),
      weights_(arena.tile(taps_, tiling.width)),
      ends_(arena.tile(lesser(tiling.chunk, tiling.p.line), 2 * tiling.width)),
      gradient_(arena.tile(tiling.backward ? taps_ : 0, tiling.width)) {}

/// Calls `body(tap, first channel, element of kernel)` for each tap of each head of the block.
AG_INLINE void KernelMixer::for_taps(const Strided& kernel, const auto& body) const {
  const AftProblem& p = tiling_.p;
  const int sign = tiling_.backward ? -1 : 1;
  for (int64_t tap = 0; tap < taps_; ++tap) {
    Real* at = kernel.at<Real>(0, block_.first / p.head_width,
                               p.weight_extents.rows / 2 + sign * (tap / across_ - p.lines),
                               p.origin + sign * (tap % across_ - tiling_.reach.before));
    for (int c = 0; c < block_.channels; c += p.head_width, at += kernel.head) body(tap, c, *at);
  }
}

/// Calls `body(sources, targets, shift, first tap)` for each pair of lines within the kernel, by
/// source.
AG_INLINE void KernelMixer::for_lines(Run sources, Run targets, const auto& body) const {
  const AftProblem& p = tiling_.p;
  for (int32_t j = sources.tokens.begin / p.line * p.line; j < sources.tokens.end; j += p.line) {
    for (int32_t down = -p.lines; down <= p.lines; ++down) {
      const int32_t i = j - down * p.line;
      if (i >= targets.tokens.end || i + p.line <= targets.tokens.begin) continue;
      body(sources.within({j, j + p.line}), targets.within({i, i + p.line}), j - i,
           int64_t{down + p.lines} * across_);
    }
  }
}

void KernelMixer::mix(Block block, Run sources, Run sums, const Real* base) {
  const AftProblem& p = tiling_.p;
  const int width = tiling_.width;
  if (block.first != block_.first) {
    block_ = block;
    fill(weights_.data, taps_ * weights_.stride, 0);
    for_taps(p.weights, [&](int64_t tap, int first, Real w) {
      for (int c = first; c < first + p.head_width; ++c) weights_[tap][c] = w;
    });
    exponentiate(weights_.data, taps_ * weights_.stride);
  }

  // The lines above and below the kernel, then the ends of each line within it.
  const int32_t above = p.line == p.length ? p.length : p.lines * p.line;
  add_far(sources, sums, 2 * width, {above, above}, p.line, base);
  const AftReach reach = tiling_.reach;
  Run ends = {ends_, {-1, -1}};
  for_lines(sources, sums, [&](Run from, Run to, int32_t shift, int64_t tap) {
    if (ends.tokens.begin != to.tokens.begin + shift) {
      ends.tokens = {to.tokens.begin + shift, to.tokens.end + shift};
      add_far(from, ends, 2 * width, reach, 1, nullptr);
    }
    for (int c = 0; c < width; c += kVectors * kLanes) {
      for (int32_t i = to.tokens.begin; i < to.tokens.end; ++i) {
        const Tokens whole = reach.around({i + shift, i + shift + 1});
        const Run near = from.within(whole);
        convolve(weights_.from(tap + near.tokens.begin - whole.begin, c), near.tile.from(0, c),
                 near.tokens.count(), width, ends[i + shift] + c, to[i] + c);
      }
    }
  });
}

void KernelMixer::correlate(Block /*block*/, Run sources, Run factors) {
  if (!correlating_) fill(gradient_.data, taps_ * gradient_.stride, 0);
  correlating_ = true;
  // All taps pass over a few targets at a time, which stay in the first-level cache.
  constexpr int32_t kTargets = 32;
  for_lines(sources, factors, [&](Run from, Run to, int32_t shift, int64_t first_tap) {
    for (int32_t i = to.tokens.begin; i < to.tokens.end; i += kTargets) {
      const Tokens some = to.tokens.within({i, i + kTargets});
      for (int c = 0; c < tiling_.width; c += kVectors * kLanes) {
        for (int32_t tap = 0; tap < across_; ++tap) {
          const int32_t offset = shift + tap - tiling_.reach.before;
          const Run near = from.within({some.begin + offset, some.end + offset});
          if (near.tokens.count() <= 0) continue;
          add_products(near.tile.from(0, c), {to[near.tokens.begin - offset] + c, to.tile.stride},
                       near.tokens.count(), tiling_.width, gradient_[first_tap + tap] + c);
        }
      }
    }
  });
}

void KernelMixer::flush(const Strided& slab) {
  correlating_ = false;
  for_taps(slab, [&](int64_t tap, int first, Real& to) {
    Real total = 0;
    for (int c = first; c < first + tiling_.p.head_width; ++c) total += gradient_[tap][c];
    to += weight_gradient(weights_[tap][first], total);
  });
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
