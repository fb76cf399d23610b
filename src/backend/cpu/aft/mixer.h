// Weighted sums of a window's sources at a chunk's targets, and the gradient of the weights.
//
// exp(logit + w) is taken as exp(logit - row_max) exp(w), with one maximum for each channel of the
// window, so a pair costs a multiply-add. Every sum is one of positive weights: nothing is
// subtracted.
#pragma once

#include "backend/cpu/aft/tiling.h"

namespace attention_grid::cpu::AG_TARGET::aft {

// The factors are trusted while what underflows in one of them cannot matter: at most
// 2^-126 * exp(kMostWeight) * exp(kMostRise) / kLeastSum = 2^-32 of a softmax.
inline constexpr Real kMostWeight = 20;
inline constexpr Real kMostRise = 24;
inline constexpr Real kLeastSum = 0x1p-30;

struct Terms {
  Vec x;
  Vec y;

  AG_INLINE Terms operator+(const Terms& other) const { return {x + other.x, y + other.y}; }
};

/// A row for each of some tokens: x in the first Tiling::width columns, and y in as many more.
struct Run {
  Tile tile;
  Tokens tokens;

  AG_INLINE Real* operator[](int32_t token) const { return tile[token - tokens.begin]; }
  AG_INLINE Run from(int column) const { return {tile.from(0, column), tokens}; }
  AG_INLINE Run within(Tokens other) const {
    const Tokens part = tokens.within(other);
    return {tile.from(part.begin - tokens.begin), part};
  }
};

/// exp(w) in place, and infinity where w is too large to be trusted.
void exponentiate(Real* weights, int64_t count);

/// The gradient of w from that of exp(w). Either being 0 outweighs the other not being finite.
template <class T>
AG_INLINE T weight_gradient(T factor, T gradient) {
  return factor == 0 || gradient == 0 ? T{} : factor * gradient;
}

/// For weights that all channels share: matrix products along the band.
class BandMixer {
 public:
  BandMixer(Arena& arena, const Tiling& tiling);

  void mix(Block block, Run sources, Run sums, const Real* base);

  /// Adds the product of each source with each target's factors to the pair's gradient.
  void correlate(Block block, Run sources, Run factors);
  void flush(const Strided& slab);

 private:
  void prepare(int64_t b, Tokens queries, Tokens keys);

  /// Rows overlap, each holding only the keys within `margin_` of its band.
  AG_INLINE int64_t index(int32_t t, int32_t j) const {
    return (t - queries_.begin) * step_ + (j - keys_.begin);
  }
  AG_INLINE int64_t size() const { return index(queries_.end, keys_.end); }
  AG_INLINE Tokens keys_of(int32_t t, int32_t margin) const {
    return keys_.within({t - tiling_.p.left - margin, t + tiling_.p.right + margin + 1});
  }

  const Tiling& tiling_;
  bool wide_;
  int32_t strip_;
  int32_t margin_;
  int64_t step_;
  Real* weights_;
  Real* gradient_;
  Tile transposed_;  // Panels of the targets' factors, one below the other.
  int64_t b_ = -1;
  Tokens queries_;
  Tokens keys_;
  bool correlating_ = false;
};

/// For a kernel, whose weights differ by lane: a depthwise convolution, a vector of channels at a
/// time. A sequence is an image of one line.
class KernelMixer {
 public:
  KernelMixer(Arena& arena, const Tiling& tiling);

  void mix(Block block, Run sources, Run sums, const Real* base);
  void correlate(Block block, Run sources, Run factors);
  void flush(const Strided& slab);

 private:
  /// The lines of a window that are within the kernel of a chunk's targets.
  struct Lines {
    Tokens tokens;
    int32_t length;
    int32_t count;
  };

  Lines lines_of(Tokens window, Tokens targets) const;
  void for_taps(const Strided& kernel, const auto& body) const;
  void lay_out(Run sources, Lines lines, const Real* base);
  void for_lines(Lines lines, Tokens targets, const auto& body) const;

  const Tiling& tiling_;
  int32_t across_;  // The taps in a line.
  int64_t taps_;
  int64_t pitch_;  // Of a line with its margins.
  Vec* weights_;   // By vector of channels, then by the offset from a target to its source.
  Vec* gradient_;  // Likewise.
  Terms* plane_;   // The lines side by side, between margins of zeros as wide as the kernel.
  Terms* ends_;    // For each place in a line, the sum of the line outside the kernel.
  Terms* above_;   // For each line, the sum of all sources before it,
  Terms* below_;   // and of those from it on.
  Block block_ = {0, -1, 0};
  bool correlating_ = false;
};

}  // namespace attention_grid::cpu::AG_TARGET::aft
