// A few tokens of the recurrence, as products with the state S that they start from.
//
// With a[t] = exp(decay[t]), let w(j, t) be the product of a over j < s <= t, and w(t) that over
// all s <= t. Token t writes k[t] u[t]^T to the state, where u is v or, under the delta rule,
//
//   u[t]   = beta[t] (v[t] - S^T (w(t) k[t]) - sum over j < t of  (k[t] . w(j, t) k[j]) u[j])
//   out[t] = scale   (       S^T (w(t) q[t]) + sum over j <= t of (q[t] . w(j, t) k[j]) u[j])
//   next S = w(last) S + sum over j of (w(j, last) k[j]) u[j]^T.
//
// Each w is a running product. Nothing is divided by one and no logarithms are subtracted, so any
// decay is as exact as in the plain recurrence. The sums over j are loops that end at t, because a
// product with a triangle of zeros would let a later NaN through.
#pragma once

#include "backend/cpu/linear/entry.h"
#include "backend/cpu/tile/rows.h"
#include "backend/cpu/tile/scratch.h"

namespace attention_grid::cpu::AG_TARGET::linear {

/// The work within a chunk grows with its size, and the passes over the state with their number.
inline constexpr int kChunk = 16;

/// Some value columns of one head of one sequence. They depend on no others.
struct Part {
  Sequence sequence;
  int32_t head;
  int32_t first_column;
  int columns;
};

/// Slice number `slice` of `head`, which counts the heads of all sequences.
AG_INLINE Part part_of(const LinearProblem& p, int64_t head, int64_t slice, int columns) {
  const auto first = static_cast<int32_t>(slice * columns);
  return {p.sequences[head / p.heads], static_cast<int32_t>(head % p.heads), first,
          lesser(columns, p.value_dim - first)};
}

/// Each slice of a head's columns repeats the work on q and k, which costs more than these do.
inline constexpr int kLeastColumns = 16;

/// The width of the slices that give each worker at most one. No state depends on it.
AG_INLINE int slice_columns(const LinearProblem& p, int workers) {
  const auto wanted =
      static_cast<int>(greater<int64_t>(workers / (p.sequences.count() * p.heads), 1));
  return round_up(ceil_div(p.value_dim, lesser(wanted, ceil_div(p.value_dim, kLeastColumns))),
                  kLanes);
}

/// Where a chunk of a part's sequence starts.
struct Place {
  int32_t head;
  int32_t token;
};

/// Calls `body.operator()<Vectors>(column)` for strips of at most `Widest` vectors.
template <int Widest>
AG_INLINE void for_each_strip(int columns, const auto& body, int column = 0) {
  for (; column + (Widest - 1) * kLanes < columns; column += Widest * kLanes) {
    body.template operator()<Widest>(column);
  }
  if constexpr (Widest > 1) for_each_strip<Widest / 2>(columns, body, column);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): `index` is a name that is being declared.
#define AG_EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)

/// For each of `rows` rows, the sum of the first `width` elements of the vectors `term(row,
/// column)`. `sums` has room for whole vectors.
AG_INLINE void sum_rows(int rows, int width, Real* sums, const auto& term) {
  const int whole = width - width % kLanes;
  const Ints is_rest = first_lanes(width - whole);
  for (int first = 0; first < rows; first += kLanes) {
    Vec each[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      Vec sum = {};
      if (first + i < rows) {
        for (int c = 0; c < whole; c += kLanes) sum += term(first + i, c);
        if (whole < width) sum += is_rest ? term(first + i, whole) : Vec{};
      }
      each[i] = sum;
    }
    store(sums + first, sum_each(each));
  }
}

/// Its tokens are the next visible ones, so padding does not even change the rounding.
class Chunk {
 public:
  /// For parts of at most `columns` columns.
  Chunk(Arena& arena, const LinearProblem& p, int columns);

  /// Takes the tokens from `first` on, and returns where the next chunk starts.
  int32_t take(int32_t first);

  /// Queues another chunk for prefetching: its q, k and decay, and then any tensor like v.
  void expect(Place place, bool with_queries);
  void expect_values(const Strided& tensor, Place place);

  /// The chunk's rows of a tensor. They are valid until the next call of one of these.
  Rows rows(const Strided& tensor, int64_t head, int width, int32_t first_column = 0);
  Rows value_rows(const Strided& tensor);

  /// The rows as a tile: where they lie if they are laid out like one, and else `spare`.
  Tile in_place(const Rows& rows, Tile spare) const;

  /// The same, after loading them if they are not in place.
  Tile view(const Rows& rows, Tile spare) const;

  /// The part's rows of a tensor of states, or zeros if that is absent.
  void load_state(const Strided& states, Tile to);
  void store_state(Tile from, const Strided& states);

  /// Sets `queries` and `keys`, and fills `factors`, `betas` and `inverse_norms`. With `copies`, or
  /// if they are normalised, the rows are those of `inputs`.
  void read_tokens(bool with_queries, bool copies = false);

  /// Fills `pairs`, `last_keys`, `last_factors` and `read_factors`, and `weighted` if the decay is
  /// per channel.
  void weigh(bool with_queries);

  /// Fills `weighted` and `last_factors`.
  void weigh_inputs(bool with_queries);

  /// Writes the rows of `out`, which may be `outputs`, and leaves u in `updates`.
  void solve(Tile state, Tile values, Tile out);

  /// The same with no queries, for the backward pass. It returns u, and u / beta replaces v.
  Tile solve_keys(Tile state, Tile values);

  /// `to` may be `from`.
  void advance(Tile from, Tile written, Tile to);

  AG_INLINE Tile key_pairs() const { return pairs.from(count); }

  /// The vector of a from a channel on, for each token.
  AG_INLINE Tile factors_at(int channel) const {
    return factors.from(0, p.per_channel ? channel : 0);
  }

  const LinearProblem& p;
  Part part = {};
  int count = 0;
  PrefetchQueue ahead;

  Tile queries = {};
  Tile keys = {};
  Tile inputs;         ///< Room for the rows of q, then those of k.
  Tile factors;        ///< a. A head's one decay fills one vector.
  Tile weighted;       ///< The rows of q, then those of k, times w(t).
  Tile pairs;          ///< q[t] . w(j, t) k[j] at [t][j] for j <= t. key_pairs() has k[t] for q[t].
  Tile last_keys;      ///< w(j, last) k[j] in column j.
  Tile outputs;        ///< The products of the state with q, then those with k.
  Tile updates;        ///< u.
  Real* last_factors;  ///< w(last).
  Real betas[kChunk];
  Real read_factors[kChunk];  ///< w(t) if it is one number, which can wait until after S^T; else 1.
  Real inverse_norms[2 * kChunk];  ///< Of the rows of `inputs`, if they were normalised.

 private:
  Rows state_rows(const Strided& states);
  void load_factors();
  void weigh_by_head(bool with_queries);
  void read_state(Tile state, bool with_queries);
  void normalize(int first, int rows);

  int32_t tokens_[kChunk];
  int64_t* offsets_;
};

}  // namespace attention_grid::cpu::AG_TARGET::linear
