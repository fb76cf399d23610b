#include "backend/cpu/attention/list_products.h"

#include "backend/cpu/simd/elements.h"
#include "backend/cpu/tile/pairs.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// Calls `body` with a null pointer to the type of the elements, of which pairs have only one.
AG_INLINE void with_stored(DType dtype, const auto& body) {
  if constexpr (kPair == 2) {
    body(static_cast<Bf16*>(nullptr));
  } else {
    with_element(dtype, body);
  }
}

/// The bytes of a row that give one vector of an operand.
template <class Element>
constexpr int64_t kStepBytes = sizeof(Element) * kLanes* kPair;

/// A register block of weigh() has so many heads and vectors of columns.
constexpr int kHeads = 4 * kPair;
constexpr int kVectors = kStripVectors / kPair;
constexpr int kColumns = kVectors * kLanes;

/// So many rows stay in the first-level cache while all heads read them.
constexpr int kWeighedKeys = 48 * kPair;

/// The right operand of one step of weigh(), from kPair rows.
template <class Element>
AG_INLINE void load_values(const char* const* rows, int64_t byte, Vec (&values)[kVectors]) {
#ifdef AG_PAIRS
  static_assert(kVectors == 2);
  const auto even = load<Shorts>(rows[0] + byte);
  const auto odd = load<Shorts>(rows[1] + byte);
  values[0] = interleave<0>(even, odd);
  values[1] = interleave<1>(even, odd);
#else
#pragma GCC unroll 4
  for (int i = 0; i < kVectors; ++i)
    values[i] = in_register(read(reinterpret_cast<const Element*>(rows[0] + byte) + i * kLanes));
#endif
}

template <class Element>
void weigh_block(const char* const* rows, int keys, int64_t byte, Tile weights, Tile to) {
  Vec sums[kHeads][kVectors] = {};
  const Real* weight = weights.data;
#pragma GCC unroll 2
  for (int key = 0; key < keys; key += kPair, weight += weights.stride) {
    Vec values[kVectors];
    load_values<Element>(rows + key, byte, values);
#pragma GCC unroll 8
    for (int h = 0; h < kHeads; ++h) {
      const Vec left = broadcast(weight + h);
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) sums[h][i] = dot_step(left, values[i], sums[h][i]);
    }
  }
  store_block(sums, to, [](const Real* old, int, int, Vec sum) { return load(old) + sum; });
}

/// Stops the compiler from taking the lanes out of a register, by shuffles.
AG_INLINE const char* in_memory(const void* address) {
  asm("" : "+r"(address));
  return static_cast<const char*>(address);
}

/// In step with the arithmetic, it fetches its next strip and, into the second-level cache, the
/// first `other_bytes` of this strip's rows of `others`.
template <class Element>
void dot_lanes(const char* const* rows, int64_t bytes, const char* const* others,
               int64_t other_bytes, int keys, Tile columns, Tile to) {
  constexpr int kStrip = ListProducts::kStrip;
  for (int key = 0; key < keys; key += kStrip) {
    Vec sums[kStrip] = {};
    const Real* column = columns.data;
    for (int64_t first = 0; first < bytes; first += kStepBytes<Element>) {
#pragma GCC unroll 12
      for (int i = 0; i < kStrip; ++i) {
        __builtin_prefetch(rows[key + kStrip + i] + first);
        if (first < other_bytes) prefetch(reinterpret_cast<intptr_t>(others[key + i] + first));
      }
      const char* from[kStrip];
      [[maybe_unused]] Vec widened[kStrip];
#pragma GCC unroll 12
      for (int i = 0; i < kStrip; ++i) {
        from[i] = rows[key + i] + first;
        if constexpr (kStepBytes<Element> != sizeof(Vec)) {
          widened[i] = read(reinterpret_cast<const Element*>(from[i]));
          from[i] = in_memory(widened + i);
        }
      }
#pragma GCC unroll 16
      for (int d = 0; d < kLanes; ++d, column += columns.stride) {
        const Vec right = in_register(load(column));
#pragma GCC unroll 12
        for (int i = 0; i < kStrip; ++i)
          sums[i] = dot_step(broadcast(from[i] + d * sizeof(Real)), right, sums[i]);
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kStrip; ++i) store(to[key + i], sums[i]);
  }
}

}  // namespace

bool ListProducts::suit(const Problem& problem, Side weighed) {
  const Problem& p = problem;
  return p.plan.selection.list_length != 0 && HeadGroups(p).fold <= lesser(16, kPanel) &&
         !p.mods.can_hide() && p.kv.is_stored_as(p.q.dtype) &&
         (kPair == 1 || p.q.dtype == DType::bf16) && !p.kv.is_paged() && p.kv.k.column == 1 &&
         p.kv.v.column == 1 && p.head_dim > 0 && p.value_dim > 0 &&
         p.head_dim % (kLanes * kPair) == 0 && p.value_dim % (kLanes * kPair) == 0 &&
         (weighed == kKeys ? p.head_dim : p.value_dim) % kColumns == 0;
}

void ListProducts::find_rows(const ScoreTile& score_tile) {
  const Panel& panel = score_tile.panel;
  const HeadGroup& head_group = panel.head_group;
  const Plan& plan = problem_.plan;
  const int32_t* list = plan.key_rows.at(head_group.b, head_group.head) +
                        int64_t{panel.slot[0]} * plan.selection.list_length +
                        score_tile.slots.begin;
  keys_ = score_tile.count();
  heads_ = panel.count;
  const int count = round_up(keys_, kStrip) + kStrip;
  const int listed = lesser(count, panel.reach.near.end - score_tile.slots.begin);
  const int64_t size = size_of(problem_.q.dtype);
  for (int side = 0; side < 2; ++side) {
    const Strided& tensor = side == kKeys ? problem_.kv.k : problem_.kv.v;
    const char* first = static_cast<const char*>(tensor.data) +
                        tensor.offset(head_group.b, head_group.kv_head) * size;
    const int64_t step = tensor.row * size;
    const char** rows = rows_[side];
#pragma GCC unroll 4
    for (int i = 0; i < listed; ++i) rows[i] = first + list[i] * step;
    // Zeros complete the last pair and the last strip.
    for (int i = listed; i < count; ++i) rows[i] = reinterpret_cast<const char*>(kZeros.data);
  }
}

void ListProducts::dot(Side side, Tile columns, Tile to) const {
  with_stored(problem_.q.dtype, [&]<class Element>(Element*) {
    constexpr int64_t kSize = sizeof(Element);
    // Either pass reads the values after the keys.
    const int64_t values = side == kKeys ? width(kValues) * kSize : 0;
    for (int lane = 0; lane < heads_; lane += kLanes) {
      dot_lanes<Element>(rows_[side], width(side) * kSize, rows_[kValues], values, keys_,
                         columns.from(0, lane), to.from(0, lane));
    }
  });
}

void ListProducts::weigh(Side side, Tile weights, Tile sums) const {
  with_stored(problem_.q.dtype, [&]<class Element>(Element*) {
    for (int key = 0; key < keys_; key += kWeighedKeys) {
      for (int column = 0; column < width(side); column += kColumns) {
        for (int head = 0; head < heads_; head += kHeads) {
          weigh_block<Element>(rows_[side] + key, lesser(kWeighedKeys, keys_ - key),
                               column * sizeof(Element), weights.from(key / kPair, head),
                               sums.from(head, column));
        }
      }
    }
  });
}

}  // namespace attention_grid::cpu::AG_TARGET
