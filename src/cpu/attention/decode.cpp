#include "cpu/attention/decode.h"

#include "cpu/attention/decode_products.h"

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

/// The rows of a block where they lie or, if the products cannot read them there, in `copy`.
Stream stream_of(const Plan& plan, const Strided& tensor, int width, const Meeting& m, Tile copy) {
  const Stack& stack = m.panel.stack;
  // A key map, such as a page table, may continue anywhere.
  const int32_t later = m.keys.slots.begin + kBlock;
  const int32_t next_row = plan.key_rows && later < plan.key_count(stack.b, stack.head)
                               ? plan.key_row(stack.b, stack.head, later)
                               : m.keys.row[0] + kBlock;
  const int padded = round_up(width, kStep);
  Stream stream = {reinterpret_cast<const char*>(copy.data), 0, m.count(), padded};
  if (width == 0) return stream;
  with_element(tensor.dtype, [&]<class Element>(Element*) {
    constexpr int64_t kSize = sizeof(Element);
    const auto row = [&](int key) {
      return tensor.at<Element>(stack.b, stack.kv_head, m.keys.row[key]);
    };
    stream.next = reinterpret_cast<intptr_t>(tensor.data) +
                  tensor.offset(stack.b, stack.kv_head, next_row) * kSize;
    stream.next_stride = tensor.row * kSize;
    if (m.keys.consecutive && tensor.column == 1 && padded == width) {
      stream.data = reinterpret_cast<const char*>(row(0));
      stream.stride = tensor.row * kSize;
      return;
    }
    stream.stride = padded * kSize;
    const int64_t column = tensor.column;
    for (int key = 0; key < stream.count; ++key) {
      Element* to = reinterpret_cast<Element*>(copy.data) + int64_t{key} * padded;
      const Element* from = row(key);
      __builtin_memset(to + padded - kStep, 0, kStep * kSize);
      if (column == 1) __builtin_memcpy(to, from, width * kSize);
      for (int c = 0; c < width && column != 1; ++c)
        __builtin_memcpy(to + c, from + c * column, kSize);
    }
  });
  return stream;
}

}  // namespace

Decode::Decode(Arena& arena, const Problem& problem, int /*max_panels*/)
    : problem_(problem),
      width_(round_up(problem.width, kStep)),
      value_width_(round_up(problem.value_width, kStep)),
      queries_(arena.tile(kDecodeMembers, width_)),
      sums_(arena.tile(kDecodeMembers, value_width_)),
      block_sums_(arena.tile(kDecodeMembers, value_width_)),
      scores_(arena.panel(kBlock + kSums)),
      copy_(arena.tile(lesser(kBlock, problem.plan.keys), greater(width_, value_width_))) {}

void Decode::start(const Panel* panels, int /*count*/) {
  const Panel& panel = panels[0];
  int64_t offsets[kPanel];
  panel.offsets(problem_.q, offsets);
  fill(queries_.data, kDecodeMembers * queries_.stride, 0);
  load_rows({problem_.q, offsets, panel.count, problem_.width}, queries_);
  reorder(problem_.k.dtype, queries_, panel.count, width_, false);
  fill(sums_.data, panel.count * sums_.stride, 0);
  // The products leave the spare lanes alone, and the softmax keeps them finite.
  fill(scores_.data, int64_t{lesser(kBlock, problem_.plan.keys)} * kPanel, 0);
}

void Decode::meet(int /*panel*/, const Meeting& m, Logits& logits, Softmax& softmax) {
  const DType dtype = problem_.k.dtype;
  const int queries = m.panel.count;
  // When the products are the logits already, several keys can share a vector.
  const int period = queries == 3 ? 4 : queries;
  const bool packed = period <= lesser(4, kLanes / 2) && m.count() % kLanes == 0 &&
                      problem_.dropout == 0 && logits.changes_nothing(m);
  const Tile scores = {scores_.data, packed ? period : kPanel};

  const Stream k = stream_of(problem_.plan, problem_.k, problem_.width, m, copy_);
  for_each_run(dtype, queries, [&]<class Element, int Queries>(int first) {
    score<Element, Queries>(k, queries_.from(first), scores.from(0, first));
  });
  bool hidden = false;
  if (packed) {
    softmax.update_packed(problem_, logits.unit(), scores, m.count());
  } else {
    hidden = logits.apply(m, scores);
    softmax.update(problem_, m, logits.unit(), scores);
  }
  const Stream v = stream_of(problem_.plan, problem_.v, problem_.value_width, m, copy_);
  fill(block_sums_.data, round_up(queries, 4) * block_sums_.stride, 0);
  for_each_run(dtype, queries, [&]<class Element, int Queries>(int first) {
    weigh<Element, Queries>(v, scores.from(0, first), block_sums_.from(first));
  });

  // A weight of 0 does not keep a NaN value out of a sum, so try again without such keys.
  if (hidden && clear_non_finite(block_sums_, queries, value_width_)) {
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
    const Vec keep = splat(softmax.keep[i]);
    Real* sums = sums_[i];
    const Real* more = block_sums_[i];
    for (int c = 0; c < v.width; c += kLanes)
      store(sums + c, fma(load(sums + c), keep, load(more + c)));
  }
}

Tile Decode::values(int /*panel*/, int queries) {
  reorder(problem_.v.dtype, sums_, queries, value_width_, true);
  return sums_;
}

}  // namespace attention_grid::cpu::AG_TARGET
