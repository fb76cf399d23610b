#include "backend/cpu/attention/decode.h"

#include "backend/cpu/attention/decode_int8.h"
#include "backend/cpu/attention/decode_narrow.h"
#include "backend/cpu/attention/stored.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// One half of the step whose column i is column `From(i)` of the given one.
template <auto From, int Half, std::size_t... Lane>
AG_INLINE Vec pick(Step step, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(step.first, step.second, From(Half * kLanes + Lane)...);
}

constexpr int evens_first(int i) { return i % kLanes * 2 + i / kLanes; }
constexpr int in_turns(int i) { return i / 2 + i % 2 * kLanes; }

/// Puts the columns of `rows` rows in the order in which bf16 is read, or back.
template <auto From>
void reorder(Tile tile, int rows, int width) {
  constexpr auto kAll = std::make_index_sequence<kLanes>{};
  for (int row = 0; row < rows; ++row) {
    for (Real* at = tile[row]; at < tile[row] + width; at += kStep) {
      const Step step = {load(at), load(at + kLanes)};
      store(at, pick<From, 0>(step, kAll));
      store(at + kLanes, pick<From, 1>(step, kAll));
    }
  }
}

/// How many columns the last step of a row shares with the one before it.
AG_INLINE int repeats(int width) { return width < kStep ? 0 : round_up(width, kStep) - width; }

/// Lays out rows of q as the steps of k are read. A column that is read twice counts half each
/// time; once in full and once with a weight of 0 would turn an infinity into NaN.
void repeat_columns(Tile tile, int rows, int width) {
  const int count = repeats(width);
  for (int row = 0; row < rows && count > 0; ++row) {
    Real* last = tile[row] + width + count - kStep;
    __builtin_memmove(last, last - count, kStep * sizeof(Real));
    for (int c = -count; c < count; ++c) last[c] /= 2;
  }
}

void drop_repeats(Tile tile, int rows, int width) {
  const int count = repeats(width);
  for (int row = 0; row < rows && count > 0; ++row) {
    Real* last = tile[row] + width + count - kStep;
    __builtin_memmove(last - count, last, kStep * sizeof(Real));
  }
}

/// Calls `body.operator()<Queries>(first)` for runs of 8, 4, 2 or 1 that cover the queries. A run
/// may include a spare lane.
AG_INLINE void for_each_run(int queries, const auto& body) {
  int first = 0;
  if constexpr (kSums >= 16) {
    for (; queries - first >= 7; first += 8) body.template operator()<8>(first);
  }
  for (; queries - first >= 3; first += 4) body.template operator()<4>(first);
  if (queries - first == 2) body.template operator()<2>(first);
  if (queries - first == 1) body.template operator()<1>(first);
}

}  // namespace

Decode::Decode(Arena& arena, const Problem& problem, int /*max_panels*/)
    : problem_(problem),
      head_dim_(round_up(problem.head_dim, kStep)),
      value_dim_(round_up(problem.value_dim, problem.kv.dtype() == DType::i8 ? 2 * kStep : kStep)),
      queries_(arena.tile(kDecodeMembers, head_dim_)),
      sums_(arena.tile(kDecodeMembers, value_dim_)),
      block_sums_(arena.tile(kDecodeMembers, value_dim_)),
      scores_(arena.panel(kBlock + kSums)),
      pairs_(arena.panel(kInPairs<Bf16> ? kBlock + kSums : 0).data),
      k_(arena, problem, DecodedRows::Side::keys),
      v_(arena, problem, DecodedRows::Side::values),
      lines_(arena, greater(k_.row_bytes(), v_.row_bytes())) {}

void Decode::start(const Panel* panels, int /*count*/) {
  const Panel& panel = panels[0];
  int64_t offsets[kPanel];
  panel.offsets(problem_.q, offsets);
  fill(queries_.data, round_up(panel.count, 4) * queries_.stride, 0);
  load_rows({problem_.q, offsets, panel.count, problem_.head_dim}, queries_);
  fill(sums_.data, panel.count * sums_.stride, 0);
  k_.start();
  v_.start();
#ifndef AG_DOUBLE
  if (problem_.kv.dtype() == DType::i8) {
    for (int i = 0; i < kPanel; ++i) {
      query_steps_[i] = i < panel.count ? round_query(queries_[i], problem_.head_dim) : 0;
    }
    return;
  }
#endif
  if (k_.is_narrow()) return;
  repeat_columns(queries_, panel.count, problem_.head_dim);
  if (problem_.kv.dtype() != DType::bf16) return;
  if (kInPairs<Bf16>) {
    pair_columns(queries_, queries_, panel.count, head_dim_);
  } else {
    reorder<evens_first>(queries_, panel.count, head_dim_);
  }
}

void Decode::find_scores(const Stream& k, int queries, Tile scores, Prefetcher& ahead) const {
  if (k_.is_narrow()) {
    return with_element(problem_.kv.dtype(), [&]<class Element>(Element*) {
      for (int i = 0; i < queries; ++i)
        score_narrow<Element>(k, queries_[i], scores.from(0, i), ahead);
    });
  }
  for_each_run(queries, [&]<int Queries>(int first) {
    const Tile q = queries_.from(first);
#ifndef AG_DOUBLE
    if (problem_.kv.dtype() == DType::i8) {
      return with_short_products([&]<bool Fused>() {
        score_int8<Queries, Fused>(k, q, query_steps_ + first, scores.from(0, first), ahead);
      });
    }
#endif
    with_element(problem_.kv.dtype(), [&]<class Element>(Element*) {
      score<Element, Queries>(k, q, scores.from(0, first), ahead);
    });
  });
}

void Decode::add_values(const Stream& v, int queries, Tile weights, Tile sums,
                        Prefetcher& ahead) const {
  if (v_.is_narrow()) {
    return with_element(problem_.kv.dtype(), [&]<class Element>(Element*) {
      for (int i = 0; i < queries; ++i)
        weigh_narrow<Element>(v, weights.from(0, i), sums[i], ahead);
    });
  }
#ifndef AG_DOUBLE
  if (problem_.kv.dtype() == DType::i8) {
    const RoundedWeights rounded(v, weights, queries);
    return for_each_run(queries, [&]<int Queries>(int first) {
      with_short_products([&]<bool Fused>() {
        constexpr int kMost = lesser(Queries, kSums / 4);
        for (int i = first; i < first + Queries; i += kMost) {
          weigh_int8<kMost, Fused>(v, rounded, i, sums, ahead);
        }
      });
    });
  }
#endif
  for_each_run(queries, [&]<int Queries>(int first) {
    with_element(problem_.kv.dtype(), [&]<class Element>(Element*) {
      weigh<Element, Queries>(v, weights.from(0, first), sums.from(first), ahead);
    });
  });
}

// The products fetch a pass ahead: first these values, and then the next keys. Floats that lie back
// to back and are read once are fetched later, so that they are still in the first-level cache.
Prefetcher Decode::plan_prefetches(const ScoreTile& score_tile) {
  constexpr int64_t kLinesAhead = 128;
  constexpr int64_t kWidestRow = 512;
  const int count = score_tile.count();
  const bool is_int8 = problem_.kv.dtype() == DType::i8;
  int64_t bytes = 0;
  for_each_run(score_tile.panel.count, [&]<int Queries>(int /*first*/) {
    bytes += k_.read_bytes() + v_.read_bytes() * (is_int8 ? ceil_div(Queries, kSums / 4) : 1);
  });
  const bool apart = !values_lie_in_keys(problem_);
  const bool soon = apart && !is_int8 && bytes == k_.read_bytes() + v_.read_bytes() &&
                    bytes <= 2 * kWidestRow && k_.is_one_run(count) && v_.is_one_run(count);
  lines_.clear();
  if (soon) k_.list(score_tile, lines_);
  if (apart) v_.list(score_tile, lines_);
  const int64_t own = lines_.count();
  k_.list_following(score_tile, abreast_, lines_);
  return soon ? lines_.over(lesser(kLinesAhead, own / 2), own, bytes * count)
              : lines_.over(0, lines_.count(), bytes * count);
}

void Decode::meet(int /*panel*/, const ScoreTile& score_tile, Logits& logits, Softmax& softmax) {
  const int queries = score_tile.panel.count;
  // Where the logits are simple, several keys can share a vector.
  const int period = queries <= 2 ? queries : round_up(queries, 4);
  const bool packed = period <= kLanes / 2 && problem_.dropout == 0 && logits.can_pack(score_tile);
  const Tile scores = {scores_.data, packed ? period : kPanel};
  // The products leave the spare lanes alone, and the softmax must find numbers there.
  if (!packed || period > queries + (k_.is_narrow() ? 0 : 1))
    fill(scores.data, score_tile.count() * scores.stride, 0);

  k_.find(score_tile);
  v_.find(score_tile);
  Prefetcher ahead = plan_prefetches(score_tile);
  find_scores(k_.stream(score_tile), queries, scores, ahead);
  bool hidden = false;
  if (packed) {
    hidden = logits.apply_packed(score_tile, scores.data);
    softmax.update_packed(problem_, logits.unit(), scores, score_tile.count());
  } else {
    hidden = logits.apply(score_tile, scores);
    softmax.update(problem_, score_tile, logits.unit(), scores);
  }
  const Stream v = v_.stream(score_tile);
  Tile weights = scores;
#ifdef AG_PAIRS
  if (problem_.kv.dtype() == DType::bf16 && !v_.is_narrow()) {
    weights.data = pairs_;
    pair_weights(scores, weights, v.count, queries);
  }
#endif
  fill(block_sums_.data, round_up(queries, 4) * block_sums_.stride, 0);
  add_values(v, queries, weights, block_sums_, ahead);

  // A weight of 0 does not keep a NaN value out of a sum, so try again with zeros for such values.
  const bool may_leak = hidden && problem_.kv.dtype() != DType::i8 && !v_.is_narrow();
  if (may_leak && clear_non_finite(block_sums_, queries, value_dim_)) {
    fill(block_sums_.data, queries * block_sums_.stride, 0);
    for (int i = 0; i < queries; ++i) {
      intptr_t rows[kBlock + 1];
      for (int key = 0; key <= v.count; ++key) {
        rows[key] = v.rows[key < v.count && scores[key][i] != 0 ? key : v.count];
      }
      add_values({rows, v.count, v.width, v.channels}, 1, weights.from(0, i), block_sums_.from(i),
                 ahead);
    }
  }
  for (int i = 0; i < queries; ++i) {
    mix_rows(sums_[i], softmax.keep[i], sums_[i], 1, block_sums_[i], value_dim_);
  }
}

Tile Decode::values(int /*panel*/, int queries) {
#ifndef AG_DOUBLE
  if (problem_.kv.dtype() == DType::i8) {
    for (int i = 0; i < queries; ++i) restore_channels(sums_[i], problem_.value_dim);
    return sums_;
  }
#endif
  if (v_.is_narrow()) return sums_;
  if (problem_.kv.dtype() == DType::bf16) reorder<in_turns>(sums_, queries, value_dim_);
  drop_repeats(sums_, queries, problem_.value_dim);
  return sums_;
}

}  // namespace attention_grid::cpu::AG_TARGET
