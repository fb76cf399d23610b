#include "cpu/attention/decode.h"

#include "cpu/simd/elements.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// Rows are read two vectors at a time.
constexpr int kStep = 2 * kLanes;

/// Independent sums in registers: enough to hide the latency of a multiply-add.
constexpr int kSums = greater(8, kLanes);

struct Step {
  Vec first;
  Vec second;
};

template <class Element>
AG_INLINE Step read_step(const char* row, int column) {
  const Element* from = reinterpret_cast<const Element*>(row) + column;
#ifndef AG_DOUBLE
  // Taking the even elements, then the odd ones, needs no shuffle.
  if constexpr (std::is_same_v<Element, Bf16>) {
    const auto pairs = load<Words>(from);
    return {bit_cast<Vec>(pairs << 16), bit_cast<Vec>(pairs & 0xFFFF0000)};
  }
#endif
  return {read(from), read(from + kLanes)};
}

/// Puts the columns of `rows` rows in the order in which read_step gives bf16, or back.
void reorder(Tile tile, int rows, int width, bool back) {
  for (int row = 0; row < rows; ++row) {
    for (Real* step = tile[row]; step < tile[row] + width; step += kStep) {
      Real old[kStep];
      __builtin_memcpy(old, step, sizeof old);
#pragma GCC unroll 32
      for (int i = 0; i < kStep; ++i) {
        const int split = i / 2 + i % 2 * kLanes;
        step[back ? i : split] = old[back ? split : i];
      }
    }
  }
}

/// The addresses of rows that are needed next: those in `rows`, `ahead` bytes on.
struct Upcoming {
  const char* const* rows;
  int64_t ahead;

  AG_INLINE void fetch(int key, int64_t byte) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie outside the tensor.
    __builtin_prefetch(
        reinterpret_cast<char*>(reinterpret_cast<intptr_t>(rows[key]) + ahead + byte), 0, 2);
  }
};

/// scores[key][query] for `Queries` queries.
template <class Element, int Queries>
void score(const char* const* k, int count, int width, Tile queries, Tile scores, Upcoming next) {
  constexpr int kKeys = kSums / Queries;
  for (int key = 0; key < count; key += kKeys) {
    Vec sums[kSums] = {};
    for (int c = 0; c < width; c += kStep) {
#pragma GCC unroll 16
      for (int j = 0; j < kKeys; ++j) {
        next.fetch(key + j, c * int64_t{sizeof(Element)});
        const Step step = read_step<Element>(k[key + j], c);
#pragma GCC unroll 4
        for (int i = 0; i < Queries; ++i) {
          Vec& sum = sums[j * Queries + i];
          sum = fma(step.first, load(queries[i] + c), sum);
          sum = fma(step.second, load(queries[i] + c + kLanes), sum);
        }
      }
    }
    Real dots[kSums];
#pragma GCC unroll 4
    for (int i = 0; i < kSums; i += kLanes) store(dots + i, sum_each(sums + i));
#pragma GCC unroll 16
    for (int j = 0; j < kKeys; ++j) {
      __builtin_memcpy(scores[key + j], dots + j * Queries, Queries * sizeof(Real));
    }
  }
}

/// sums[query] = the weighted sum of `Steps` steps of the values, from `column` on.
template <class Element, int Queries, int Steps>
AG_INLINE void weigh_columns(const char* const* v, int count, int column, Tile weights, Tile to,
                             Upcoming next) {
  Step sums[Queries][Steps] = {};
  for (int key = 0; key < count; ++key) {
#pragma GCC unroll 8
    for (int s = 0; s < Steps; ++s) {
      next.fetch(key, (column + s * kStep) * int64_t{sizeof(Element)});
      const Step step = read_step<Element>(v[key], column + s * kStep);
#pragma GCC unroll 4
      for (int i = 0; i < Queries; ++i) {
        const Vec weight = splat(weights[key][i]);
        sums[i][s] = {fma(step.first, weight, sums[i][s].first),
                      fma(step.second, weight, sums[i][s].second)};
      }
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < Queries; ++i) {
#pragma GCC unroll 8
    for (int s = 0; s < Steps; ++s) {
      store(to[i] + column + s * kStep, sums[i][s].first);
      store(to[i] + column + s * kStep + kLanes, sums[i][s].second);
    }
  }
}

template <class Element, int Queries, int Steps = kSums / 2 / Queries>
void weigh(const char* const* v, int count, Span columns, Tile weights, Tile to, Upcoming next) {
  for (; columns.begin + Steps * kStep <= columns.end; columns.begin += Steps * kStep) {
    weigh_columns<Element, Queries, Steps>(v, count, columns.begin, weights, to, next);
  }
  if constexpr (Steps > 1) weigh<Element, Queries, Steps / 2>(v, count, columns, weights, to, next);
}

/// Calls `body.operator()<Element, Queries>(first)` for runs of 4, 2 or 1 that cover the queries.
/// A run may include a spare lane.
AG_INLINE void for_each_run(DType dtype, int queries, const auto& body) {
  with_element(dtype, [&]<class Element>(Element*) {
    int first = 0;
    for (; queries - first >= 3; first += 4) body.template operator()<Element, 4>(first);
    if (queries - first == 2) body.template operator()<Element, 2>(first);
    if (queries - first == 1) body.template operator()<Element, 1>(first);
  });
}

}  // namespace

Decode::Source Decode::source_for(Arena& arena, const Strided& tensor, int width) {
  Source source;
  source.width = round_up(width, kStep);
  const bool in_place = tensor.column == 1 && source.width == width && width > 0;
  source.dtype = in_place ? tensor.dtype : kRealDType;
  source.copy = in_place ? Tile{} : arena.tile(kBlock, source.width);
  return source;
}

Decode::Decode(Arena& arena, const Problem& problem, int /*max_panels*/)
    : problem_(problem),
      k_(source_for(arena, problem.k, problem.width)),
      v_(source_for(arena, problem.v, problem.value_width)),
      queries_(arena.tile(kDecodeMembers, k_.width)),
      sums_(arena.tile(kDecodeMembers, v_.width)),
      block_sums_(arena.tile(kDecodeMembers, v_.width)),
      scores_(arena.panel(kBlock + kSums)),
      row_(arena.tile(1, v_.width)) {}

void Decode::start(const Panel* panels, int /*count*/) {
  const Panel& panel = panels[0];
  int64_t offsets[kPanel];
  panel.offsets(problem_.q, offsets);
  fill(queries_.data, panel.lanes * queries_.stride, 0);
  load_rows({problem_.q, offsets, panel.count, problem_.width}, queries_);
  if (k_.dtype == DType::bf16) reorder(queries_, panel.count, k_.width, false);
  fill(sums_.data, panel.count * sums_.stride, 0);
  // The products leave the spare lanes alone, and the softmax keeps them finite.
  fill(scores_.data, int64_t{lesser(kBlock, problem_.plan.keys)} * kPanel, 0);
}

void Decode::locate(const Rows& rows, Source& source) {
  if (source.copy.data == nullptr) {
    const int64_t size = size_of(source.dtype);
    const char* data = static_cast<const char*>(rows.tensor.data);
    for (int i = 0; i < rows.count; ++i) source.rows[i] = data + rows.offsets[i] * size;
  } else {
    for (int i = 0; i < rows.count; ++i) {
      if (source.width > 0) store(source.copy[i] + source.width - kLanes, Vec{});
      source.rows[i] = reinterpret_cast<const char*>(source.copy[i]);
    }
    load_rows(rows, source.copy);
  }
  for (int i = 0; i < kSums; ++i) source.rows[rows.count + i] = source.rows[rows.count - 1];
}

void Decode::load_block(Keys& keys, const Stack& stack) {
  locate(keys.rows_of(problem_.k, stack, problem_.width), k_);
  locate(keys.rows_of(problem_.v, stack, problem_.value_width), v_);
}

// Each product prefetches the rows of the next, so that memory is never idle for long.
void Decode::meet(int /*panel*/, const Meeting& m, Logits& logits, Softmax& softmax) {
  const int queries = m.panel.count;
  for_each_run(k_.dtype, queries, [&]<class Element, int Queries>(int first) {
    score<Element, Queries>(k_.rows, m.count(), k_.width, queries_.from(first),
                            scores_.from(0, first), {v_.rows, 0});
  });
  const bool hidden = logits.apply(m, scores_);
  softmax.update(problem_, m, logits.unit(), scores_);
  const Upcoming next_keys = {k_.rows, m.count() * problem_.k.row * size_of(problem_.k.dtype)};
  for_each_run(v_.dtype, queries, [&]<class Element, int Queries>(int first) {
    weigh<Element, Queries>(v_.rows, m.count(), {0, v_.width}, scores_.from(0, first),
                            block_sums_.from(first), next_keys);
  });
  if (hidden && clear_non_finite(block_sums_, queries, v_.width)) {
    weigh_visible_values(m);
  } else if (v_.dtype == DType::bf16) {
    reorder(block_sums_, queries, v_.width, true);
  }
  for (int i = 0; i < queries; ++i) {
    for (int c = 0; c < v_.width; c += kLanes) {
      store(sums_[i] + c,
            fma(load(sums_[i] + c), splat(softmax.keep[i]), load(block_sums_[i] + c)));
    }
  }
}

// A weight of 0 does not keep a NaN value out of a sum, so this leaves such keys out.
void Decode::weigh_visible_values(const Meeting& m) {
  fill(block_sums_.data, m.panel.count * block_sums_.stride, 0);
  for (int key = 0; key < m.count(); ++key) {
    load_rows({problem_.v, m.keys.offsets + key, 1, problem_.value_width}, row_);
    for (int i = 0; i < m.panel.count; ++i) {
      if (scores_[key][i] == 0) continue;
      for (int c = 0; c < problem_.value_width; c += kLanes) {
        Real* sum = block_sums_[i] + c;
        store(sum, fma(load(row_[0] + c), splat(scores_[key][i]), load(sum)));
      }
    }
  }
}

}  // namespace attention_grid::cpu::AG_TARGET
