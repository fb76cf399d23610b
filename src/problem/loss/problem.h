// The validated arguments of the ops of attention_grid/loss.h.
#pragma once

#include "core/call.h"

namespace attention_grid {

/// Matrices lie on the row and column axes, and vectors on the row axis. No size is 0.
struct LogitRows {
  int64_t rows = 0;
  int32_t classes = 0;
  Strided input;
  Strided output;
};

/// The input is the logits, and the output their gradient, which may be left out.
struct LossProblem : LogitRows {
  Strided targets;
  Strided weights;
  Strided losses;
  Strided predictions;
  Strided class_weight;  ///< On the column axis.
  int64_t ignore_index = 0;
  double smoothing = 0;
  double softcap = 0;  ///< 0 is none.

  AG_INLINE int64_t target(int64_t row) const { return targets.integer(0, 0, row); }
  AG_INLINE bool is_class(int64_t id) const { return id >= 0 && id < classes; }

  template <class Real>
  AG_INLINE Real weight(int64_t row) const {
    return weights ? *weights.at<const Real>(0, 0, row) : Real{1};
  }

  /// A loss is the sum of -log p over the classes, times their even shares, plus that of the
  /// target times its own share.
  template <class Real>
  AG_INLINE Real own_share(int32_t id) const {
    return static_cast<Real>(1 - smoothing) * weight_of_class<Real>(id);
  }

  template <class Real>
  AG_INLINE Real even_share(int32_t id) const {
    return static_cast<Real>(smoothing) / static_cast<Real>(classes) * weight_of_class<Real>(id);
  }

  template <class Real>
  AG_INLINE Real weight_of_class(int32_t id) const {
    return class_weight ? *class_weight.at<const Real>(0, 0, 0, id) : Real{1};
  }

  AG_INLINE void predict(int64_t row, int32_t best) const {
    if (predictions.dtype == DType::i32) {
      *predictions.at<int32_t>(0, 0, row) = best;
    } else {
      *predictions.at<int64_t>(0, 0, row) = best;
    }
  }
};

struct LossKernels {
  void (*cross_entropy)(const LossProblem&, Call&);
  void (*log_softmax)(const LogitRows&, Call&);
  /// The input is the upstream gradient.
  void (*log_softmax_backward)(const LogitRows&, const Strided& log_probabilities, Call&);
};

}  // namespace attention_grid
