// Rotary position embedding and its gradient. Bad arguments throw std::invalid_argument.
#pragma once

#include <cstdint>
#include <optional>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// Stretches an embedding over a longer context. A pair's frequency f becomes
/// (1 - r) f + r f / factor, where r rises from 0 at the pair `ramp_start` to 1 at `ramp_end`. The
/// default ramp slows all pairs, which is linear interpolation; YaRN spares the first ones.
struct RotaryScaling {
  double factor = 1;  ///< At least 1.
  double ramp_start = -1;
  double ramp_end = 0;
  double magnitude = 1;  ///< Multiplies the rotated channels.
};

/// Row i of sequence b sits at offset + positions[b, i], or at offset + i without `positions`. Pair
/// p of its first `rotary_dim` channels turns by the angle position * base^(-2p / rotary_dim).
struct Rotary {
  View positions;  ///< Optional [B, N], [1, N] or [N]: i32, i64, or without tables any float.
  std::int64_t offset = 0;
  std::optional<std::int64_t> rotary_dim;  ///< Even; the head dimension by default.
  double base = 10000;
  bool interleaved = false;  ///< Pairs channel 2p with 2p + 1, and not p with p + rotary_dim / 2.

  /// Optional [positions, pairs], in f32 or the dtype of x: the factors of each position and pair,
  /// in place of the formula's. They set `rotary_dim`. A position that they lack is refused on the
  /// CPU, and gets their nearest row on CUDA.
  View cosines{};
  View sines{};

  RotaryScaling scaling{};  ///< Not with tables.
};

/// `x` and `out` are [B, H, N, D], and may be the same view.
void rotary_embedding(const Rotary& rotary, const View& x, const View& out,
                      const Context& context = {});

void rotary_embedding_backward(const Rotary& rotary, const View& grad_out, const View& grad_x,
                               const Context& context = {});

}  // namespace attention_grid
