// From the products q.k of a tile to its scores: modifiers, hiding and the dropout mask.
#pragma once

#include "backend/cuda/common/softmax.h"
#include "backend/cuda/sm80/product.h"

namespace attention_grid::cuda::sm80 {

/// What modifiers and dropout need of kCell key slots, worked out once for the block.
struct alignas(16) KeyLabels {
  int32_t rows[kCell];
  uint32_t codes[kCell];

  /// Slots past the last key take its row, so that their bias can be read.
  AG_DEVICE void fill(const Problem& p, const Dropout& dropout, int64_t b, int32_t h,
                      int32_t first) {
    if (threadIdx.x >= kCell) return;
    const int32_t slot = lesser(first + static_cast<int32_t>(threadIdx.x), p.plan.keys - 1);
    const int32_t row = p.plan.key_row(b, h, slot);
    rows[threadIdx.x] = row;
    if (p.dropout > 0) codes[threadIdx.x] = dropout.key_code(row);
  }
};

/// The queries and keys behind one lane's entries of a result of 16 rows.
struct Pairs {
  int64_t b;
  int32_t heads[2];
  int32_t rows[2];
  const KeyLabels& keys;
  int first_column;  ///< The lane's.
  bool consecutive;  ///< Whether the tile's key rows count up from an even one.

  AG_DEVICE int32_t key_row(int n, int i) const { return keys.rows[first_column + 8 * n + i % 2]; }

  AG_DEVICE int64_t offset(const Strided& x, int n, int i) const {
    return x.offset(b, heads[i / 2], rows[i / 2], key_row(n, i));
  }
};

/// The key's row minus the query's position.
struct Distances {
  const Pairs& pairs;
  int32_t shift;

  AG_DEVICE Distances(const Problem& p, const Pairs& pairs)
      : pairs(pairs), shift(p.plan.position(pairs.b, 0)) {}

  AG_DEVICE int32_t operator()(int n, int i) const {
    return pairs.key_row(n, i) - (pairs.rows[i / 2] + shift);
  }
};

/// A bias of -inf hides a key even when its product is NaN.
AG_DEVICE float with_bias(float logit, float bias) {
  return bias == -kInfinity ? bias : logit + bias;
}

template <int kN>
AG_DEVICE void add_bias(const Strided& bias, const Pairs& pairs, Sums<1, kN>& scores) {
  const int64_t odd = bias.batch | bias.head | bias.row;
  const bool in_pairs = pairs.consecutive && bias.column == 1 && odd % 2 == 0 &&
                        reinterpret_cast<uint64_t>(bias.data) % 8 == 0;
  if (!in_pairs) {
    for_each_entry(scores, [&](int m, int n, int i) {
      scores[m][n][i] = with_bias(scores[m][n][i], load_element(bias, pairs.offset(bias, n, i)));
    });
    return;
  }
  const int64_t starts[2] = {pairs.offset(bias, 0, 0), pairs.offset(bias, 0, 2)};
  if (bias.dtype == DType::f32) {
    for_each_entry(scores, [&](int m, int n, int i) {
      const float* row = static_cast<const float*>(bias.data) + starts[i / 2];
      const FloatPair pair = reinterpret_cast<const FloatPair*>(row)[4 * n];
      scores[m][n][i] = with_bias(scores[m][n][i], i % 2 == 0 ? pair.first : pair.second);
    });
  } else {
    for_each_entry(scores, [&](int m, int n, int i) {
      const uint16_t* row = static_cast<const uint16_t*>(bias.data) + starts[i / 2];
      const uint32_t pair = reinterpret_cast<const uint32_t*>(row)[4 * n];
      scores[m][n][i] = with_bias(scores[m][n][i], widen(bias.dtype, pair >> i % 2 * 16));
    });
  }
}

/// A warp's registers as ScoreMods works on them.
template <int kN>
struct ScoreFragment {
  using Value = float;

  const Problem& p;
  const Pairs& pairs;
  Sums<1, kN>& x;
  Sums<1, kN>& saved;

  AG_DEVICE static float splat(float a) { return a; }
  AG_DEVICE static float multiply(float a, float b) { return __fmul_rn(a, b); }
  AG_DEVICE static float fma(float a, float b, float c) { return fmaf(a, b, c); }
  AG_DEVICE static float abs(float a) { return fabsf(a); }
  AG_DEVICE static float tanh(float a) { return tanhf(a); }

  template <class F>
  AG_DEVICE void map(const F& f) const {
    for_each_entry(x, [&](int m, int n, int i) { x[m][n][i] = f(x[m][n][i]); });
  }

  template <class F>
  AG_DEVICE void map_saving(const F& f) const {
    for_each_entry(x, [&](int m, int n, int i) { x[m][n][i] = f(x[m][n][i], saved[m][n][i]); });
  }

  template <class F>
  AG_DEVICE void map_by_distance(const Strided& per_head, const F& f) const {
    const Distances distance(p, pairs);
    const float entries[2] = {*per_head.at<const float>(pairs.b, pairs.heads[0]),
                              *per_head.at<const float>(pairs.b, pairs.heads[1])};
    for_each_entry(x, [&](int m, int n, int i) {
      x[m][n][i] = f(x[m][n][i], entries[i / 2], static_cast<float>(distance(n, i)));
    });
  }

  AG_DEVICE void add_relative_bias(const ScoreMods& mods) const {
    const Distances distance(p, pairs);
    for_each_entry(x, [&](int m, int n, int i) {
      const int32_t column = mods.relative_column(distance(n, i));
      const float bias = *mods.relative_bias.at<const float>(0, pairs.heads[i / 2], 0, column);
      x[m][n][i] = with_bias(x[m][n][i], bias);
    });
  }

  AG_DEVICE void add_bias(const Strided& bias) const { sm80::add_bias(bias, pairs, x); }

  template <class F>
  AG_DEVICE void chain(const F& f) const {
    for_each_entry(x, [&](int m, int n, int i) {
      if (x[m][n][i] != 0) x[m][n][i] *= f(saved[m][n][i]);
    });
  }
};

/// Sets to -inf the scores whose bit is clear. `visible` starts at the warp's first row, and bit
/// `first_column` of each word is the warp's first column.
template <int kM, int kN>
AG_DEVICE void hide(Sums<kM, kN>& scores, const uint64_t* visible, int first_column) {
  AG_UNROLL
  for (int r = 0; r < 2 * kM; ++r) {
    const uint64_t bits = visible[8 * r + lane_row()] >> (first_column + lane_column());
    AG_UNROLL
    for (int c = 0; c < 2 * kN; ++c) {
      const auto word = static_cast<uint32_t>(bits >> c / 8 * 32);
      float& score = scores[r / 2][c / 2][r % 2 * 2 + c % 2];
      if ((word & 1U << (c % 8 / 2 * 8 + c % 2)) == 0) score = -kInfinity;
    }
  }
}

/// Bit 4n + i is set when dropout keeps entry [0][n][i].
template <int kN>
AG_DEVICE uint32_t dropout_bits(const Dropout& dropout, const Pairs& pairs) {
  const uint32_t queries[2] = {dropout.query_code(pairs.heads[0], pairs.rows[0]),
                               dropout.query_code(pairs.heads[1], pairs.rows[1])};
  uint32_t bits = 0;
  AG_UNROLL
  for (int bit = 0; bit < 4 * kN; ++bit) {
    const uint32_t key = pairs.keys.codes[pairs.first_column + bit / 4 * 8 + bit % 2];
    if (dropout.keeps(queries[bit % 4 / 2], key)) bits |= 1U << bit;
  }
  return bits;
}

template <int kN>
AG_DEVICE void drop(Sums<1, kN>& values, uint32_t kept_bits) {
  for_each_entry(values, [&](int m, int n, int i) {
    if ((kept_bits & 1U << (4 * n + i)) == 0) values[m][n][i] = 0;
  });
}

}  // namespace attention_grid::cuda::sm80
