// The passes before and after a key-outer backward kernel.
//
// With P the probabilities and dP = dout . v (times the dropout mask and gain), the gradient of a
// logit is P * (dP - delta), where delta = dout . out - dlse.
#pragma once

#include "backend/cuda/common/softmax.h"
#include "core/call.h"
#include "problem/attention/problem.h"

namespace attention_grid::cuda {

/// What the backward kernel needs of one query slot. A visible pair has the probability
/// 2^((x - row_max) * to_log2 - log_sum). The defaults, which make that 0, stand for rows that see
/// nothing and for the slots past the last.
struct alignas(16) QueryTerms {
  float row_max = 0;
  float log_sum = kInfinity;
  float delta = 0;
  int32_t row = 0;  ///< The slot's query row.
};

/// The probability of a row's sink, whose score is `sink`.
AG_DEVICE float sink_probability(const QueryTerms& row, float sink, const Scoring& scoring) {
  if (row.log_sum == kInfinity) return 0;
  return ptx::exp2((sink - row.row_max) * scoring.to_log2 - row.log_sum);
}

/// A sink's value is 0, so with w its probability its gradient is the sum of -w * delta over the
/// rows. A 16-bit `out` is too coarse for that. The sum of P * dP over a row's keys is the exact
/// dout . out, and equals sum(dS) + (1 - w) * delta, whatever the error of delta. If this returns
/// true, begin_backward() writes the rest, and the kernel must add the sum of -w * dS over all
/// pairs.
AG_INLINE bool sums_sinks_over_keys(const Problem& problem, const Gradients& gradients) {
  return gradients.sinks && problem.out.dtype != DType::f32 &&
         gradients.sink_share != SinkShare::alone;
}

/// Scratch in slot order, with the slots of each head padded to a multiple of kSlotPadding.
struct BackwardScratch {
  static constexpr int32_t kSlotPadding = 128;

  int32_t heads = 0;
  int32_t slots = 0;  ///< Padded.
  int32_t width = 0;  ///< Of dq, padded as the kernel asks.
  int32_t copies = 0;
  int64_t copy_size = 0;
  QueryTerms* terms = nullptr;  ///< [B, H, slots].

  /// Sums of dS . K, not yet scaled: [copies, B, H, slots / 16, width / 8] fragments of 16 rows
  /// by 8 columns, each laid out by ptx::add_fragment().
  float* dq = nullptr;

  AG_INLINE QueryTerms* terms_of(int64_t b, int32_t h) const {
    return terms + (b * heads + h) * slots;
  }

  /// The fragment that holds (slot, column).
  AG_INLINE float* fragment(int32_t copy, int64_t b, int32_t h, int32_t slot,
                            int32_t column) const {
    return dq + copy * copy_size + ((b * heads + h) * slots + slot / 16 * 16) * width +
           column / 8 * 128;
  }
};

/// Fills the terms, zeroes `copies` sums of dq of `padded_width` columns (a multiple of 8), and
/// writes the gradient of the sinks.
BackwardScratch begin_backward(const Problem& problem, const Gradients& gradients,
                               int32_t padded_width, int32_t copies, Call& call);

/// Adds the copies in order, scales them and writes `gradients.q`.
void end_backward(const Problem& problem, const Gradients& gradients,
                  const BackwardScratch& scratch, Call& call);

}  // namespace attention_grid::cuda
