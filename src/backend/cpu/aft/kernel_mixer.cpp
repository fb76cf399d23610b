#include "backend/cpu/aft/mixer.h"

namespace attention_grid::cpu::AG_TARGET::aft {
namespace {

// Targets whose sums are in registers at once: 14 of the 16 of AVX2. Most images are 7 n wide.
constexpr int kTargets = 7;

// Taps whose gradients are in registers at once.
constexpr int kTaps = 12;

/// Stops the compiler from holding sources in registers from step to step, and spilling the sums.
AG_INLINE const Terms* afresh(const Terms* sources) {
  asm("" : "+r"(sources));
  return sources;
}

/// The part of a kernel that meets some neighbouring targets, from its first line and tap on.
struct Patch {
  const Vec* weights;
  const Terms* sources;  // Of the first target.
  const Terms* ends;
  int32_t lines;
  int32_t taps;
  int32_t across;  // From one line to the next in `weights`,
  int64_t pitch;   // and in `sources` and `ends`.
};

/// Writes the sums of `count` targets, at most kTargets.
__attribute__((noinline)) void convolve(Patch patch, const Terms& far, Tile targets, int count,
                                        int width) {
  Vec x[kTargets];
  Vec y[kTargets];
#pragma GCC unroll 8
  for (int i = 0; i < kTargets; ++i) {
    x[i] = far.x;
    y[i] = far.y;
  }
  for (int32_t line = 0; line < patch.lines; ++line) {
    const Terms* ends = patch.ends + line * patch.pitch;
#pragma GCC unroll 8
    for (int i = 0; i < kTargets; ++i) {
      x[i] += ends[i].x;
      y[i] += ends[i].y;
    }
    for (int32_t tap = 0; tap < patch.taps; ++tap) {
      const Vec weight = in_register(patch.weights[int64_t{line} * patch.across + tap]);
      const Terms* sources = afresh(patch.sources + line * patch.pitch + tap);
#pragma GCC unroll 8
      for (int i = 0; i < kTargets; ++i) {
        x[i] = fma(weight, sources[i].x, x[i]);
        y[i] = fma(weight, sources[i].y, y[i]);
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kTargets; ++i) {
    if (i >= count) break;
    store(targets[i], x[i]);
    store(targets[i] + width, y[i]);
  }
}

/// Adds to `taps` neighbouring gradients the products of `count` targets with their sources.
template <int Taps = kTaps>
void add_products(Tile targets, int count, int width, const Terms* sources, Vec* gradient,
                  int taps) {
  if constexpr (Taps > 1) {
    if (taps < Taps) return add_products<Taps - 1>(targets, count, width, sources, gradient, taps);
  }
  Vec sums[Taps] = {};
  for (int i = 0; i < count; ++i) {
    const Terms* near = afresh(sources + i);
    const Vec x = in_register(load(targets[i]));
    const Vec y = in_register(load(targets[i] + width));
#pragma GCC unroll 12
    for (int tap = 0; tap < Taps; ++tap) {
      sums[tap] = fma(y, near[tap].y, fma(x, near[tap].x, sums[tap]));
    }
  }
#pragma GCC unroll 12
  for (int tap = 0; tap < Taps; ++tap) gradient[tap] += sums[tap];
}

}  // namespace

KernelMixer::KernelMixer(Arena& arena, const Tiling& tiling)
    : tiling_(tiling),
      across_(tiling.p.left + tiling.p.right + 1),
      taps_(int64_t{across_} * (2 * tiling.p.lines + 1)),
      pitch_(int64_t{lesser(tiling.p.line, tiling.most_tokens)} + across_ + kTargets),
      weights_(arena.take<Vec>(taps_ * tiling.width / kLanes)),
      gradient_(arena.take<Vec>(tiling.backward ? taps_ * tiling.width / kLanes : 0)) {
  const int64_t lines = ceil_div(tiling.most_tokens, tiling.p.line);
  plane_ = arena.take<Terms>(lines * pitch_);
  ends_ = arena.take<Terms>(lines * pitch_);
  above_ = arena.take<Terms>(lines + 1);
  below_ = arena.take<Terms>(lines + 1);
}

KernelMixer::Lines KernelMixer::lines_of(Tokens window, Tokens targets) const {
  const AftProblem& p = tiling_.p;
  if (p.line == p.length) return {window, window.count(), 1};
  const Tokens near =
      window.within({targets.begin - p.lines * p.line, targets.end + p.lines * p.line});
  return {near, p.line, near.count() / p.line};
}

/// Calls `body(index in weights_, lane, element of kernel)` for each tap of each channel.
AG_INLINE void KernelMixer::for_taps(const Strided& kernel, const auto& body) const {
  const AftProblem& p = tiling_.p;
  const int sign = tiling_.backward ? -1 : 1;
  for (int c = 0; c < block_.channels; ++c) {
    int64_t index = c / kLanes * taps_;
    for (int32_t down = -p.lines; down <= p.lines; ++down) {
      Real* first = kernel.at<Real>(0, (block_.first + c) / p.head_dim,
                                    p.weight_extents.rows / 2 + sign * down,
                                    p.origin - sign * tiling_.reach.before);
      for (int32_t tap = 0; tap < across_; ++tap) {
        body(index++, c % kLanes, first[sign * tap * kernel.column]);
      }
    }
  }
}

/// Copies the first vector of the sources' channels into the plane. With `base`, also adds up
/// what lies outside the kernel.
void KernelMixer::lay_out(Run sources, Lines lines, const Real* base) {
  const int width = tiling_.width;
  const AftReach reach = tiling_.reach;
  const auto read = [=](const Real* row) AG_FLAT { return Terms{load(row), load(row + width)}; };
  for (int32_t line = 0; line < lines.count; ++line) {
    const Tile from =
        sources.tile.from(lines.tokens.begin - sources.tokens.begin + line * lines.length);
    Terms* const own = plane_ + line * pitch_ + reach.before;
    Terms* const ends = ends_ + line * pitch_;
    for (int32_t i = -reach.before; i < 0; ++i) own[i] = Terms{};
    for (int32_t i = 0; i < lines.length; ++i) own[i] = read(from[i]);
    for (int32_t i = lines.length; i < lines.length + reach.after + kTargets; ++i) own[i] = Terms{};
    if (base == nullptr) continue;

    Terms sum = {};
    for (int32_t i = 0; i < lines.length; ++i) {
      ends[i] = sum;
      if (reach.sees_before) sum = sum + own[i - reach.before];
    }
    for (int32_t i = lines.length; i < lines.length + kTargets; ++i) ends[i] = Terms{};
    for (int32_t i = greater(lines.length - reach.before, 0); i < lines.length; ++i)
      sum = sum + own[i];
    below_[line] = sum;
    sum = Terms{};
    for (int32_t i = lines.length - 1; reach.sees_after && i >= 0; --i) {
      ends[i] = ends[i] + sum;
      sum = sum + own[i + reach.after];
    }
  }
  if (base == nullptr) return;

  // A window of whole granules may begin and end with parts of lines.
  Terms rest = read(base);
  for (int32_t j = sources.tokens.begin; j < lines.tokens.begin; ++j)
    rest = rest + read(sources[j]);
  for (int32_t j = lines.tokens.end; j < sources.tokens.end; ++j) rest = rest + read(sources[j]);
  above_[0] = rest;
  for (int32_t line = 0; line < lines.count; ++line) above_[line + 1] = above_[line] + below_[line];
  below_[lines.count] = Terms{};
  for (int32_t line = lines.count; line-- > 0;) below_[line] = below_[line] + below_[line + 1];
}

/// Calls `body(targets, column, near, first tap)` for each line of targets, where `near` numbers
/// the lines of the plane that are within its kernel.
AG_INLINE void KernelMixer::for_lines(Lines lines, Tokens targets, const auto& body) const {
  const int32_t reach = tiling_.p.lines;
  for (int32_t first = targets.begin; first < targets.end; first += lines.length) {
    const int32_t line = (first - lines.tokens.begin) / lines.length;
    const Tokens near = Tokens{line - reach, line + reach + 1}.within({0, lines.count});
    body(targets.within({first, first + lines.length}), (first - lines.tokens.begin) % lines.length,
         near, int64_t{near.begin - line + reach} * across_);
  }
}

void KernelMixer::mix(Block block, Run sources, Run sums, const Real* base) {
  const int width = tiling_.width;
  if (block.first != block_.first) {
    block_ = block;
    fill(reinterpret_cast<Real*>(weights_), taps_ * width, 0);
    for_taps(tiling_.p.weights,
             [&](int64_t index, int lane, Real w) { weights_[index][lane] = w; });
    exponentiate(reinterpret_cast<Real*>(weights_), taps_ * width);
  }

  const Lines lines = lines_of(sources.tokens, sums.tokens);
  const int32_t before = tiling_.reach.before;
  for (int c = 0; c < block.channels; c += kLanes) {
    lay_out(sources.from(c), lines, base + c);
    for_lines(lines, sums.tokens, [&](Tokens targets, int32_t column, Tokens near, int64_t tap) {
      const Terms far = above_[near.begin] + below_[near.end];
      for (int32_t i = targets.begin; i < targets.end; i += kTargets, column += kTargets) {
        // The other taps meet only the margins.
        const Tokens taps =
            Tokens{before - column - kTargets + 1, before - column + lines.length}.within(
                {0, across_});
        const int64_t corner = near.begin * pitch_ + column;
        convolve({weights_ + c / kLanes * taps_ + tap + taps.begin, plane_ + corner + taps.begin,
                  ends_ + corner, near.count(), taps.count(), across_, pitch_},
                 far, {sums[i] + c, sums.tile.stride}, targets.end - i, width);
      }
    });
  }
}

void KernelMixer::correlate(Block block, Run sources, Run factors) {
  const int width = tiling_.width;
  if (!correlating_) fill(reinterpret_cast<Real*>(gradient_), taps_ * width, 0);
  correlating_ = true;
  const Lines lines = lines_of(sources.tokens, factors.tokens);
  const int32_t step = ceil_div(across_, ceil_div(across_, kTaps));
  for (int c = 0; c < block.channels; c += kLanes) {
    lay_out(sources.from(c), lines, nullptr);
    for_lines(lines, factors.tokens,
              [&](Tokens targets, int32_t column, Tokens near, int64_t first) {
                Vec* gradient = gradient_ + c / kLanes * taps_ + first;
                for (int32_t line = near.begin; line < near.end; ++line, gradient += across_) {
                  for (int32_t tap = 0; tap < across_; tap += step) {
                    add_products(factors.from(c).within(targets).tile, targets.count(), width,
                                 plane_ + line * pitch_ + column + tap, gradient + tap,
                                 lesser(step, across_ - tap));
                  }
                }
              });
  }
}

void KernelMixer::flush(const Strided& slab) {
  correlating_ = false;
  for (int64_t i = 0; i < taps_ * ceil_div(block_.channels, kLanes); ++i) {
    gradient_[i] = weight_gradient(weights_[i], gradient_[i]);
  }
  for_taps(slab, [&](int64_t index, int lane, Real& to) { to += gradient_[index][lane]; });
}

}  // namespace attention_grid::cpu::AG_TARGET::aft
