// The gradients of `bias`, `relative_bias` and `sinks`: sums to which many blocks add.
//
// Float atomics give sums that depend on the order of arrival. For a deterministic call the kernel
// therefore runs twice: first to find the largest term, then to add the terms as 64-bit integers,
// in a unit that follows from it.
#pragma once

#include <cmath>

#include "backend/cuda/ptx/thread.h"
#include "core/call.h"
#include "problem/attention/problem.h"

namespace attention_grid::cuda::sm80 {

enum class Summing : uint8_t { floats, measure, integers };

struct GradientSum {
  using Integer = unsigned long long;  // The type of the 64-bit atomics.

  Strided sums;                 ///< Floats or integers.
  uint32_t* largest = nullptr;  ///< The bits of the largest magnitude, with NaN above all.
  int32_t term_bits = 0;        ///< No sum has more than 2^term_bits terms.

  /// Integers count in units of 2^-exponent().
  AG_DEVICE int exponent() const {
    return 62 - term_bits - (static_cast<int>(*largest >> 23) - 126);
  }

  AG_DEVICE void add(Summing summing, int64_t offset, float term) const {
    if (summing == Summing::floats) {
      atomicAdd(static_cast<float*>(sums.data) + offset, term);
    } else {
      add_in_order(summing, offset, term);
    }
  }

  AG_OUT_OF_LINE void add_in_order(Summing summing, int64_t offset, float term) const {
    if (summing == Summing::measure) {
      const uint32_t bits = __float_as_uint(term) & 0x7FFFFFFF;
      if (bits > *largest) atomicMax(largest, bits);
    } else {
      atomicAdd(static_cast<Integer*>(sums.data) + offset,
                static_cast<Integer>(llrintf(ldexpf(term, exponent()))));
    }
  }
};

struct BiasGradients {
  Summing summing = Summing::floats;
  GradientSum bias;
  GradientSum relative;
  GradientSum sinks;  ///< Absent unless sums_sinks_over_keys().
};

/// Zeroes the biases' sums. When the result says `measure`, the caller runs the kernel again with
/// `integers`, and then calls end_bias_gradients(), which adds them to the gradients.
BiasGradients begin_bias_gradients(const Problem& problem, const Gradients& gradients, Call& call);

void end_bias_gradients(const Problem& problem, const Gradients& gradients,
                        const BiasGradients& sums, Call& call);

}  // namespace attention_grid::cuda::sm80
