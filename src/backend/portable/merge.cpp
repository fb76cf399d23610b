// The merged output is the mean of the parts' outputs, weighted by their denominators.
#include <cmath>

#include "backend/portable/policy.h"
#include "core/share.h"
#include "problem/merge/problem.h"

namespace attention_grid::AG_BACKEND {
namespace {

/// The parts' shares of one row's denominator.
template <class Real>
class Shares {
 public:
  AG_INLINE Shares(const Merge& merge, const RowIndex& row) : merge_(merge), row_(row) {
    for (int32_t part = 0; part < merge.count; ++part) {
      if (takes_part(part)) row_max_ = greater(row_max_, row_max_of(part));
    }
    for (int32_t part = 0; part < merge.count; ++part) {
      if (takes_part(part)) sum_ += weight(part);
    }
  }

  /// The `out` of a part that saw nothing is never read.
  AG_INLINE bool takes_part(int32_t part) const {
    return merge_.parts[part].sum ? sum_of(part) != 0 : row_max_of(part) != -INFINITY;
  }

  AG_INLINE Real of(int32_t part) const { return weight(part) / sum_; }
  AG_INLINE Real row_max() const { return row_max_; }
  AG_INLINE Real sum() const { return sum_; }
  AG_INLINE Real lse() const { return row_max_ * static_cast<Real>(merge_.unit) + std::log(sum_); }

 private:
  AG_INLINE Real read(const Strided& tensor) const {
    return *tensor.at<Real>(row_.b, row_.h, row_.i);
  }
  AG_INLINE Real row_max_of(int32_t part) const { return read(merge_.parts[part].row_max); }

  AG_INLINE Real sum_of(int32_t part) const {
    return merge_.parts[part].sum ? read(merge_.parts[part].sum) : 1;
  }

  AG_INLINE Real weight(int32_t part) const {
    const Real below = row_max_of(part) - row_max_;
    return sum_of(part) * (below == 0 ? 1 : std::exp(below * static_cast<Real>(merge_.unit)));
  }

  const Merge& merge_;
  const RowIndex& row_;
  Real row_max_ = -INFINITY;
  Real sum_ = 0;
};

template <class RowChunk>
struct MergeRows {
  using Real = typename RowChunk::Real;

  Merge merge;
  MergePart result;  ///< Its `row_max` and `sum` are optional, as is `lse`.
  Strided lse;

  AG_INLINE void operator()(int64_t row, int64_t piece) const {
    const RowChunk chunk(merge.extents, row, piece);
    const RowIndex& at = chunk.row();
    const Shares<Real> shares(merge, at);
    bool changes = !merge.in_place;
    for (int32_t part = 1; part < merge.count; ++part) changes = changes || shares.takes_part(part);
    if (changes) write_mean(chunk, shares);
    if (piece != 0) return;
    if (lse) *lse.at<Real>(at.b, at.h, at.i) = shares.lse();
    if (result.row_max) *result.row_max.at<Real>(at.b, at.h, at.i) = shares.row_max();
    if (result.sum) *result.sum.at<Real>(at.b, at.h, at.i) = shares.sum();
  }

  AG_INLINE void write_mean(const RowChunk& chunk, const Shares<Real>& shares) const {
    Real values[RowChunk::kSize];
    chunk.for_each_column([&](int i) { values[i] = 0; });
    for (int32_t part = 0; part < merge.count; ++part) {
      if (!shares.takes_part(part)) continue;
      const Real share = shares.of(part);
      chunk.read(merge.parts[part].out, [&](int i, Real value) { values[i] += share * value; });
    }
    chunk.write(result.out, [&](int i) { return values[i]; });
  }
};

/// A part's output gets its share of dout. Also leaves each chunk's part of dout . out_part.
template <class RowChunk>
struct SplitOutGradient {
  using Real = typename RowChunk::Real;

  Merge merge;
  Strided gradient;
  const MergePart* results;
  Real* dots;  ///< [row][part][piece].

  AG_INLINE void operator()(int64_t row, int64_t piece) const {
    const RowChunk chunk(merge.extents, row, piece);
    const Shares<Real> shares(merge, chunk.row());
    Real dout[RowChunk::kSize];
    chunk.read(gradient, [&](int i, Real value) { dout[i] = value; });
    for (int32_t part = 0; part < merge.count; ++part) {
      if (!shares.takes_part(part)) {
        chunk.write(results[part].out, [](int /*column*/) { return Real{0}; });
        continue;
      }
      const Real share = shares.of(part);
      chunk.write(results[part].out, [&](int i) { return share * dout[i]; });
      Real products[RowChunk::kSize] = {};
      chunk.read(merge.parts[part].out, [&](int i, Real value) { products[i] = dout[i] * value; });
      for (int half = RowChunk::kSize / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; ++i) products[i] += products[i + half];
      }
      dots[(row * merge.count + part) * RowChunk::per_row(merge.extents) + piece] = products[0];
    }
  }
};

/// A part's lse gets its share of dlse + dout . (out_part - out).
template <class Real>
struct SplitLseGradient {
  Merge merge;
  Strided gradient;  ///< Optional.
  const MergePart* results;
  const Real* dots;
  int64_t pieces;

  AG_INLINE void operator()(int64_t /*unused*/, int64_t row) const {
    const RowIndex at(merge.extents, row);
    const Shares<Real> shares(merge, at);
    Real mean = 0;
    for (int32_t part = 0; part < merge.count; ++part) {
      if (shares.takes_part(part)) mean += shares.of(part) * dot(row, part);
    }
    const Real dlse = gradient ? *gradient.at<Real>(at.b, at.h, at.i) : 0;
    for (int32_t part = 0; part < merge.count; ++part) {
      *results[part].row_max.template at<Real>(at.b, at.h, at.i) =
          shares.takes_part(part) ? shares.of(part) * (dlse + (dot(row, part) - mean)) : 0;
    }
  }

  AG_INLINE Real dot(int64_t row, int32_t part) const {
    Real sum = 0;
    for (int64_t i = 0; i < pieces; ++i) sum += dots[(row * merge.count + part) * pieces + i];
    return sum;
  }
};

void merge_rows(Merge merge, const MergePart& result, const Strided& lse, Call& call) {
  merge.parts = share_with_device<Policy>(merge.parts, merge.count, call);
  for_each_chunk<MergeRows>(result.out.dtype, merge.extents, 1000.0 * merge.count, call, merge,
                            result, lse);
}

void merge_rows_backward(Merge merge, const MergePart& gradient, const MergePart* results,
                         Call& call) {
  merge.parts = share_with_device<Policy>(merge.parts, merge.count, call);
  results = share_with_device<Policy>(results, merge.count, call);
  with_dtype(gradient.out.dtype, [&]<DType kDType>() {
    using RowChunk = Chunk<kDType, Policy::kOnHost>;
    using Real = RealFor<kDType>;
    const int64_t rows = merge.extents.row_count();
    const int64_t pieces = RowChunk::per_row(merge.extents);
    auto* dots = call.allocate<Real>(rows * merge.count * pieces);
    Policy policy(call);
    policy.for_each(rows, pieces, 2000.0 * merge.count,
                    SplitOutGradient<RowChunk>{merge, gradient.out, results, dots});
    policy.for_each(1, rows, 1000.0 * merge.count,
                    SplitLseGradient<Real>{merge, gradient.row_max, results, dots, pieces});
  });
}

}  // namespace

template <>
MergeKernels kernels() {
  return {merge_rows, merge_rows_backward};
}

}  // namespace attention_grid::AG_BACKEND
