#include "backend/cpu/attention/decode.h"

#include "backend/cpu/attention/decode_products.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// Puts the columns of `rows` rows in the order in which read_step gives `dtype`, or back.
void reorder(DType dtype, Tile tile, int rows, int width, bool back) {
  if (dtype != DType::bf16) return;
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

template <int Size>
struct Raw {
  char bytes[Size];
};

/// Calls `body(copy)` with a function that copies `bytes` bytes, which is less than 2 * Size.
template <int Size>
AG_INLINE void with_short_copy(int64_t bytes, const auto& body) {
  if constexpr (Size > 2) {
    if (bytes < Size) return with_short_copy<Size / 2>(bytes, body);
  }
  body([rest = bytes - Size](char* to, const char* from) {
    using Bytes = std::conditional_t<Size == sizeof(Vec), Vec, Raw<Size>>;
    store(to, load<Bytes>(from));
    if (rest > 0) store(to + rest, load<Bytes>(from + rest));
  });
}

/// Calls `body.operator()<Element, Queries>(first)` for runs of 8, 4, 2 or 1 that cover the
/// queries. A run may include a spare lane.
AG_INLINE void for_each_run(DType dtype, int queries, const auto& body) {
  with_element(dtype, [&]<class Element>(Element*) {
    int first = 0;
    if constexpr (kSums >= 16) {
      for (; queries - first >= 7; first += 8) body.template operator()<Element, 8>(first);
    }
    for (; queries - first >= 3; first += 4) body.template operator()<Element, 4>(first);
    if (queries - first == 2) body.template operator()<Element, 2>(first);
    if (queries - first == 1) body.template operator()<Element, 1>(first);
  });
}

/// The rows of a block where they lie or, if the products cannot read them there, in `copy`.
Stream stream_of(const Strided& tensor, int width, const ScoreTile& m, Tile copy) {
  const HeadGroup& head_group = m.panel.head_group;
  auto* room = reinterpret_cast<char*>(copy.data);
  Stream stream = {room, 0, m.count(), width == 0 ? 0 : greater(width, kStep)};
  if (width == 0) return stream;
  with_element(tensor.dtype, [&]<class Element>(Element*) {
    constexpr int64_t kSize = sizeof(Element);
    const auto* head =
        reinterpret_cast<const char*>(tensor.at<Element>(head_group.b, head_group.kv_head));
    const int64_t stride = tensor.row * kSize;
    if (m.keys.consecutive && tensor.column == 1 && width >= kStep) {
      stream.data = head + m.keys.row[0] * stride;
      stream.stride = stride;
      return;
    }
    stream.stride = stream.width * kSize;
    const auto copy_with = [&](const auto& copy_row) __attribute__((always_inline)) {
      const int32_t* rows = m.keys.row;
      const int64_t step = stream.stride;
      char* to = room;
      for (int key = 0, count = m.count(); key < count; ++key, to += step) {
        copy_row(to, head + rows[key] * stride);
      }
    };
    if (tensor.column != 1) {
      copy_with([width, column = tensor.column * kSize](char* to, const char* from) {
        for (int c = 0; c < width; ++c) __builtin_memcpy(to + c * kSize, from + c * column, kSize);
      });
    } else if (width < kStep) {
      with_short_copy<kStep * kSize / 2>(width * kSize, copy_with);
    } else {
      copy_with([width](char* to, const char* from) { __builtin_memcpy(to, from, width * kSize); });
    }
  });
  return stream;
}

AG_INLINE Upcoming upcoming(const Strided& tensor, int64_t b, int64_t head, int32_t row) {
  const int64_t size = size_of(tensor.dtype);
  return {reinterpret_cast<intptr_t>(tensor.data) + tensor.offset(b, head, row) * size,
          tensor.row * size};
}

/// Where the keys after those of a score tile are likely to be: in its head, or else in the next.
Upcoming next_keys(const Problem& p, const ScoreTile& m) {
  const HeadGroup& head_group = m.panel.head_group;
  if (m.slots.end < m.panel.reach.near.end) {
    return upcoming(p.kv.k, head_group.b, head_group.kv_head,
                    p.plan.key_row(head_group.b, head_group.head, m.slots.end));
  }
  const bool last = head_group.kv_head + 1 == p.kv_heads;
  return upcoming(p.kv.k, head_group.b + (last ? 1 : 0), last ? 0 : head_group.kv_head + 1, 0);
}

}  // namespace

Decode::Decode(Arena& arena, const Problem& problem, int /*max_panels*/)
    : problem_(problem),
      head_dim_(round_up(problem.head_dim, kStep)),
      value_dim_(round_up(problem.value_dim, kStep)),
      queries_(arena.tile(kDecodeMembers, head_dim_)),
      sums_(arena.tile(kDecodeMembers, value_dim_)),
      block_sums_(arena.tile(kDecodeMembers, value_dim_)),
      scores_(arena.panel(kBlock + kSums)),
      k_(arena.rows(lesser(kBlock, problem.plan.keys), head_dim_)),
      v_(arena.rows(lesser(kBlock, problem.plan.keys), value_dim_)) {}

void Decode::start(const Panel* panels, int /*count*/) {
  const Panel& panel = panels[0];
  int64_t offsets[kPanel];
  panel.offsets(problem_.q, offsets);
  fill(queries_.data, round_up(panel.count, 4) * queries_.stride, 0);
  load_rows({problem_.q, offsets, panel.count, problem_.head_dim}, queries_);
  repeat_columns(queries_, panel.count, problem_.head_dim);
  if (kScoresPairs<Bf16> && problem_.kv.dtype() == DType::bf16) {
    pair_columns(queries_, queries_, panel.count, head_dim_);
  } else {
    reorder(problem_.kv.dtype(), queries_, panel.count, head_dim_, false);
  }
  fill(sums_.data, panel.count * sums_.stride, 0);
  // Copies of rows that are narrower than a step leave the rest of it alone.
  const int64_t rows = lesser(kBlock, problem_.plan.keys);
  if (problem_.head_dim < kStep) fill(k_.data, rows * head_dim_, 0);
  if (problem_.value_dim < kStep) fill(v_.data, rows * value_dim_, 0);
}

void Decode::meet(int /*panel*/, const ScoreTile& m, Logits& logits, Softmax& softmax) {
  const DType dtype = problem_.kv.dtype();
  const int queries = m.panel.count;
  // Where the logits are simple, several keys can share a vector.
  const int period = queries <= 2 ? queries : round_up(queries, 4);
  const bool packed = period <= kLanes / 2 && problem_.dropout == 0 && logits.can_pack(m);
  const Tile scores = {scores_.data, packed ? period : kPanel};
  // The products leave the spare lanes alone, and the softmax must find numbers there.
  if (!packed || period > queries + 1) fill(scores.data, m.count() * scores.stride, 0);

  const HeadGroup& head_group = m.panel.head_group;
  Stream k = stream_of(problem_.kv.k, problem_.head_dim, m, k_);
  k.next = upcoming(problem_.kv.v, head_group.b, head_group.kv_head, m.keys.row[0]);
  for_each_run(dtype, queries, [&]<class Element, int Queries>(int first) {
    score<Element, Queries>(k, queries_.from(first), scores.from(0, first));
  });
  bool hidden = false;
  if (packed) {
    hidden = logits.apply_packed(m, scores.data);
    softmax.update_packed(problem_, logits.unit(), scores, m.count());
  } else {
    hidden = logits.apply(m, scores);
    softmax.update(problem_, m, logits.unit(), scores);
  }
  Stream v = stream_of(problem_.kv.v, problem_.value_dim, m, v_);
  v.next = next_keys(problem_, m);
  fill(block_sums_.data, round_up(queries, 4) * block_sums_.stride, 0);
  for_each_run(dtype, queries, [&]<class Element, int Queries>(int first) {
    weigh<Element, Queries>(v, scores.from(0, first), block_sums_.from(first));
  });

  // A weight of 0 does not keep a NaN value out of a sum, so try again without such keys.
  if (hidden && clear_non_finite(block_sums_, queries, value_dim_)) {
    fill(block_sums_.data, queries * block_sums_.stride, 0);
    with_element(dtype, [&]<class Element>(Element*) {
      for (int key = 0; key < v.count; ++key) {
        for (int i = 0; i < queries; ++i) {
          if (scores[key][i] == 0) continue;
          weigh<Element, 1>({v.data + key * v.stride, v.stride, 1, v.width}, scores.from(key, i),
                            block_sums_.from(i));
        }
      }
    });
  }
  for (int i = 0; i < queries; ++i) {
    mix_rows(sums_[i], softmax.keep[i], sums_[i], 1, block_sums_[i], value_dim_);
  }
}

Tile Decode::values(int /*panel*/, int queries) {
  reorder(problem_.kv.dtype(), sums_, queries, value_dim_, true);
  drop_repeats(sums_, queries, problem_.value_dim);
  return sums_;
}

}  // namespace attention_grid::cpu::AG_TARGET
