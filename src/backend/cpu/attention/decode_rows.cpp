#include "backend/cpu/attention/decode_rows.h"

#include "backend/cpu/attention/stored.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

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

/// A matrix in memory.
struct Bytes {
  char* data;
  int64_t stride;
};

/// Transposes `columns` runs of `keys` elements, in squares of kLanes lanes. Two elements of 16
/// bits share a lane. The last square on either axis overlaps the one before it.
template <int Size>
void transpose_elements(Bytes from, Bytes to, int columns, int keys) {
  constexpr int kShare = sizeof(Real) / Size;
  for (int next = 0; next < columns; next += kShare * kLanes) {
    const int64_t column = lesser(next, columns - kShare * kLanes);
    // The hardware follows no run this short, so the next block's are prefetched.
    for (int step = 0; step < keys; step += kLanes) {
      const int64_t key = lesser(step, keys - kLanes);
      const bool starts_line = step * Size % kCacheLine == 0;
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const char* run = from.data + (column + i * kShare) * from.stride + key * Size;
        for (int j = 0; j < kShare && starts_line; ++j) {
          prefetch(reinterpret_cast<intptr_t>(run) + j * from.stride + int64_t{kBlock} * Size);
        }
        if constexpr (kShare == 1) {
          square[i] = load(run);
        } else {
#ifndef AG_DOUBLE
          const auto high = [](const char* at) {
            return bit_cast<Words>(from_bf16(load<Halves>(at)));
          };
          square[i] = bit_cast<Vec>(high(run) >> 16 | high(run + from.stride));
#endif
        }
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        store(to.data + (key + i) * to.stride + column * Size, square[i]);
      }
    }
  }
}

AG_INLINE Upcoming upcoming(const Problem& p, DecodedRows::Side side, int64_t b, int64_t head,
                            int32_t key) {
  const bool keys = side == DecodedRows::Side::keys;
  const Strided& tensor = keys ? p.kv.k : p.kv.v;
  const int64_t size = size_of(tensor.dtype);
  return {reinterpret_cast<intptr_t>(tensor.data) + p.kv.offset(tensor, b, head, key) * size,
          tensor.row * size, tensor.row == (keys ? stored_key_width(p) : stored_value_width(p))};
}

}  // namespace

DecodedRows::DecodedRows(Arena& arena, const Problem& problem, Side side)
    : problem_(problem),
      tensor_(side == Side::keys ? problem.kv.k : problem.kv.v),
      side_(side),
      channels_(side == Side::keys ? problem.head_dim : problem.value_dim),
      stored_(side == Side::keys ? stored_key_width(problem) : stored_value_width(problem)),
      width_(
          greater(channels_, side == Side::keys && tensor_.dtype == DType::i8 ? 2 * kStep : kStep)),
      copy_(arena.rows(lesser(kBlock, problem.plan.keys), round_up(width_, kStep))) {}

// Copies of rows that are narrower than the products read leave the rest alone.
void DecodedRows::start() const {
  if (channels_ < width_) fill(copy_.data, lesser(kBlock, problem_.plan.keys) * copy_.stride, 0);
}

int DecodedRows::streams(const ScoreTile& m, Stream* to) const {
  const KvSource& kv = problem_.kv;
  const int64_t size = size_of(tensor_.dtype);
  if (channels_ == 0) {
    *to = {reinterpret_cast<char*>(copy_.data), 0, m.count(), 0, 0, after(m, 0)};
    return 1;
  }
  if (!m.keys.consecutive || tensor_.column != 1 || channels_ < width_ ||
      (kv.is_paged() && kv.pages.page_size < kShortestPage)) {
    copy(m);
    *to = {reinterpret_cast<char*>(copy_.data),
           greater(width_, stored_) * size,
           m.count(),
           width_,
           channels_,
           after(m, 0)};
    return 1;
  }
  const HeadGroup& head_group = m.panel.head_group;
  int count = 0;
  for (int first = 0; first < m.count(); first += to[count++].count) {
    const int32_t key = m.keys.row[0] + first;
    to[count] = {static_cast<const char*>(tensor_.data) +
                     kv.offset(tensor_, head_group.b, head_group.kv_head, key) * size,
                 tensor_.row * size,
                 kv.run(tensor_, head_group.b, key, m.count() - first),
                 width_,
                 channels_,
                 after(m, first)};
  }
  return count;
}

void DecodedRows::copy(const ScoreTile& m) const {
  const HeadGroup& head_group = m.panel.head_group;
  const int64_t size = size_of(tensor_.dtype);
  const int64_t bytes = stored_ * size;
  const int count = m.count();
  const Bytes room = {reinterpret_cast<char*>(copy_.data), greater(width_, stored_) * size};
  char* data = static_cast<char*>(tensor_.data);
  int64_t offsets[kBlock];
  m.keys.find_rows(tensor_, head_group, offsets);
  const auto copy_with = [&](const auto& copy_row) __attribute__((always_inline)) {
    for (int key = 0; key < count; ++key) {
      copy_row(room.data + key * room.stride, data + offsets[key] * size);
    }
  };
  const int64_t column = tensor_.column * size;
  if (column == size && bytes < int64_t{2 * sizeof(Vec)}) {
    with_short_copy<sizeof(Vec)>(bytes, copy_with);
  } else if (column == size) {
    copy_with([bytes](char* to, const char* from) { __builtin_memcpy(to, from, bytes); });
  } else {
    with_element(tensor_.dtype, [&]<class Element>(Element*) {
      constexpr int kSize = sizeof(Element);
      if (tensor_.row == 1 && m.keys.consecutive && !problem_.kv.is_paged() && count >= kLanes &&
          bytes >= int64_t{sizeof(Vec)}) {
        return transpose_elements<kSize>({data + offsets[0] * size, column}, room, stored_, count);
      }
      copy_with([width = int64_t{stored_}, column](char* to, const char* from) {
        for (int64_t c = 0; c < width; ++c) {
          __builtin_memcpy(to + c * kSize, from + c * column, kSize);
        }
      });
    });
  }
}

// What is read a pass later than the rows from `first` on: after keys their values, and after
// values the keys of the next block, in this head or else in the next. Values that lie in their
// keys are in the cache already, so both passes then fetch keys.
Upcoming DecodedRows::after(const ScoreTile& m, int first) const {
  const Problem& p = problem_;
  const HeadGroup& at = m.panel.head_group;
  if (side_ == Side::keys && !values_lie_in_keys(p)) {
    return upcoming(p, Side::values, at.b, at.kv_head, m.keys.row[first]);
  }
  if (const int32_t slot = m.slots.end + first; slot < m.panel.reach.near.end) {
    return upcoming(p, Side::keys, at.b, at.kv_head, p.plan.key_row(at.b, at.head, slot));
  }
  const bool last = at.kv_head + 1 == p.kv_heads;
  return upcoming(p, Side::keys, lesser(at.b + (last ? 1 : 0), p.batch - 1),
                  last ? 0 : at.kv_head + 1, first);
}

}  // namespace attention_grid::cpu::AG_TARGET
