// One axis of a neighbourhood: which of its positions a query sees.
#pragma once

#include "plan/bits.h"

namespace attention_grid {

/// The positions of an axis that agree modulo the dilation.
struct Line {
  int32_t residue;
  int32_t start;  ///< The number of positions in the lines of lower residues.
  int32_t length;
  int32_t index;  ///< Of the token that it was asked for.
};

struct WindowAxis {
  int32_t size;
  int32_t inner;  ///< Tokens from one position of the axis to the next.
  int32_t kernel;
  int32_t stride;
  int32_t dilation;
  bool causal;

  AG_INLINE Line line_of(int32_t token) const {
    const int32_t position = token / inner % size;
    const int32_t residue = position % dilation;
    const int32_t longer = size % dilation;
    return {residue, residue * (size / dilation) + lesser(residue, longer),
            size / dilation + (residue < longer ? 1 : 0), position / dilation};
  }

  /// The token's distance from the one that has position 0 on this axis.
  AG_INLINE int32_t offset(const Line& line, int32_t index) const {
    return (line.residue + index * dilation) * inner;
  }

  /// Lines are cut into strips so wide that a window touches two at most. Short ones stay whole.
  AG_INLINE int32_t strip_width() const {
    const int32_t width = round_up(greater(kernel - 1, 4), stride);
    const int32_t longest = ceil_div(size, dilation);
    return longest - width <= width ? longest : width;
  }

  /// Whether any window may touch two.
  AG_INLINE bool may_straddle() const {
    return kernel > 1 && strip_width() < ceil_div(size, dilation);
  }

  /// The indices of its line that a token sees; with `half`, in their first or second strip alone.
  AG_INLINE Span window(const Line& line, int32_t half = 0) const {
    const int32_t leader =
        lesser(line.index / stride * stride + (causal ? stride - 1 : stride / 2), line.length - 1);
    const int32_t begin = causal ? greater(leader - kernel + 1, 0)
                                 : clamped(leader - kernel / 2, 0, line.length - kernel);
    const int32_t end = causal ? line.index + 1 : begin + kernel;
    if (half == 0) return {begin, end};
    const int32_t cut = lesser(begin - begin % strip_width() + strip_width(), end);
    return half == 1 ? Span{begin, cut} : Span{cut, end};
  }

  /// Which of 1 to 64 neighbouring tokens lie in the window of `token` on this axis.
  AG_INLINE uint64_t bits(int32_t token, int32_t half, Span run) const {
    const Line line = line_of(token);
    const Span seen = window(line, half);
    const int32_t first = line.residue + seen.begin * dilation;
    const int32_t last = line.residue + (seen.end - 1) * dilation;
    uint64_t bits = 0;
    int32_t position = run.begin / inner % size;
    for (int32_t begin = run.begin / inner * inner; begin < run.end; begin += inner) {
      if (first <= position && position <= last && position % dilation == line.residue) {
        bits |= span_bits({begin, begin + inner}, run);
      }
      if (++position == size) position = 0;
    }
    return bits;
  }
};

}  // namespace attention_grid
