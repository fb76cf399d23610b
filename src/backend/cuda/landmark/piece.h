// What the landmark kernels share: their tiles of keys, and the softmax within one.
#pragma once

#include "backend/cuda/common/across_lanes.h"
#include "backend/cuda/sm80/jobs.h"
#include "backend/cuda/sm80/product.h"
#include "problem/landmark/problem.h"

namespace attention_grid::cuda::sm80::landmark {

inline constexpr int kThreads = 128;
inline constexpr int kPieceRows = 64;
inline constexpr int kPieceTokens = kPieceRows - 1;

/// The compiled kernels. The narrow ones have the registers to take any head in slices.
template <DType kDType, int kDim>
struct Shape {
  static constexpr DType kType = kDType;
  static constexpr int kHeadDim = kDim;
  static constexpr bool kSliced = kHeadDim == 64;
  using T = Element<kType>;
};

/// Calls `use(Shape<...>{})` for the problem.
template <class Use>
void with_shape(const Problem& p, const Use& use) {
  const int32_t width = greater(p.head_dim, p.value_dim);
  const bool narrow = width <= 64 || width > 128;
  if (p.q.dtype == DType::bf16) {
    narrow ? use(Shape<DType::bf16, 64>{}) : use(Shape<DType::bf16, 128>{});
  } else if (p.q.dtype == DType::f16) {
    narrow ? use(Shape<DType::f16, 64>{}) : use(Shape<DType::f16, 128>{});
  } else {
    use(Shape<DType::f32, 64>{});
  }
}

/// A tile of keys: up to 63 tokens of one block, and in the last row always its landmark, whose
/// logit thus lies in a register that is known at compile time.
struct Piece {
  Span block;  ///< The block's tokens. Its landmark is the slot after them.
  int32_t first = 0;

  AG_DEVICE bool exists() const { return first < block.end; }
  AG_DEVICE int32_t count() const { return lesser(block.end - first, kPieceTokens); }
  AG_DEVICE bool is_part() const { return block.end - block.begin > kPieceTokens; }
  AG_DEVICE bool is_past(int32_t span_end) const { return block.end < span_end; }

  /// For `rows` that end with the last key that is not masked.
  template <class T>
  AG_DEVICE Row<T> row_in(const SlotRows<T>& rows, int row, bool with_landmark) const {
    const Row<T> found = rows.at(row == kPieceTokens ? block.end : first + row);
    return {found.data, found.exists && (row == kPieceTokens ? with_landmark : row < count())};
  }

  /// Starts the copy. Rows that hold nothing become 0.
  template <class Tile, class T>
  AG_DEVICE void load(Tile& tile, const SlotRows<const T> rows, bool with_landmark) const {
    tile.template load<kThreads>([&](int row) { return row_in(rows, row, with_landmark); },
                                 rows.columns);
  }
};

template <class T>
AG_DEVICE SlotRows<T> key_slots(const Problem& p, const Strided& x, int64_t b, int32_t kv_head,
                                int32_t width) {
  const int32_t* rows = row_map(p.plan.key_rows, p.plan.keys_in_order, b, 0);
  return {x, b, kv_head, rows, p.plan.key_count(b, 0), width};
}

/// 0 for the rows past the last query.
AG_DEVICE int32_t span_end_or_zero(const LandmarkProblem& p, int64_t b, int32_t query) {
  return query < p.plan.queries ? p.span_end(b, query) : 0;
}

AG_DEVICE float origin_at(float row_max) { return row_max == -kInfinity ? 0 : row_max; }
AG_DEVICE float inverse_or_zero(float sum) { return sum == 0 ? 0 : ptx::reciprocal(sum); }

/// A lane's 16 entries of row `r` (see OnlineSoftmax) of a warp's product with a piece. Its
/// functions that return a number are warp-wide calls.
class PieceRow {
 public:
  static constexpr int kEntries = kPieceRows / 4;

  template <int kM>
  AG_DEVICE PieceRow(Sums<kM, kPieceRows / 8>& sums, int r) : tiles_(sums[r / 2]), half_(r % 2) {}

  AG_DEVICE float& operator[](int i) const { return tiles_[i / 2][2 * half_ + i % 2]; }

  template <class Visit>
  AG_DEVICE void for_each(const Visit& visit) const {
    AG_UNROLL
    for (int i = 0; i < kEntries; ++i) visit(i, (*this)[i]);
  }

  AG_DEVICE static bool holds_landmark() { return lane_column() == 6; }
  AG_DEVICE float& landmark() const { return (*this)[kEntries - 1]; }

  /// Turns products into scores, -inf but for the tokens before `span_end`. Returns the landmark's.
  AG_DEVICE float to_scores(const Scoring& scoring, const Piece& piece, int32_t span_end) const {
    if (!scoring.bare) for_each([&](int, float& x) { x = __fmul_rn(x, scoring.scale); });
    const float gate = sum_across(kRowLanes, holds_landmark() ? landmark() : 0);
    if (holds_landmark()) landmark() = -kInfinity;
    const int32_t visible = lesser(span_end - piece.first, piece.count());
    if (visible < kPieceTokens) {
      for_each([&](int i, float& x) {
        if (i / 2 * 8 + i % 2 >= visible - lane_column()) x = -kInfinity;
      });
    }
    return gate;
  }

  AG_DEVICE float maximum() const {
    float row_max = -kInfinity;
    for_each([&](int, float x) { row_max = fmaxf(row_max, x); });
    return max_across(kRowLanes, row_max);
  }

  /// Replaces scores by their exponentials relative to `row_max`, and returns their sum.
  AG_DEVICE float exponentiate(const Scoring& scoring, float row_max) const {
    const float origin = origin_at(row_max);
    float sum = 0;
    for_each([&](int, float& x) {
      x = ptx::exp2((x - origin) * scoring.to_log2);
      sum += x;
    });
    return sum_across(kRowLanes, sum);
  }

  /// With another row. An entry of 0 in this one keeps a NaN out.
  AG_DEVICE float dot(const PieceRow& other) const {
    float sum = 0;
    for_each([&](int i, float x) { sum = x == 0 ? sum : fmaf(x, other[i], sum); });
    return sum_across(kRowLanes, sum);
  }

  /// Adds the scores to an online softmax. Returns the factor by which its earlier terms shrink.
  AG_DEVICE float absorb_into(RowStats& stats, const Scoring& scoring) const {
    const float row_max = fmaxf(stats.row_max, maximum());
    const float keep = rebase(scoring, stats.row_max, row_max);
    stats = {row_max, fmaf(stats.sum, keep, exponentiate(scoring, row_max))};
    return keep;
  }

 private:
  float (&tiles_)[kPieceRows / 8][4];
  int half_;
};

}  // namespace attention_grid::cuda::sm80::landmark
