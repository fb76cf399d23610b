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
    for (int step = 0; step < keys; step += kLanes) {
      const int64_t key = lesser(step, keys - kLanes);
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const char* run = from.data + (column + i * kShare) * from.stride + key * Size;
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

/// The columns that the products read at once. With many queries, those for a whole step are faster
/// even though narrow rows must be copied for them.
int step_for(const Problem& problem, int channels) {
  if (problem.kv.dtype() == DType::i8) return kLanes * Int8Format::kGroup;
  return channels < kStep && HeadGroups(problem).members <= 3 ? kLanes : kStep;
}

}  // namespace

DecodedRows::DecodedRows(Arena& arena, const Problem& problem, Side side)
    : problem_(problem),
      tensor_(side == Side::keys ? problem.kv.k : problem.kv.v),
      size_(size_of(problem.kv.dtype())),
      channels_(side == Side::keys ? problem.head_dim : problem.value_dim),
      stored_(side == Side::keys ? stored_key_width(problem) : stored_value_width(problem)),
      step_(step_for(problem, channels_)),
      width_(is_narrow() ? round_up(channels_, kLanes) : greater(channels_, step_)),
      copy_(arena.rows(lesser(kBlock, problem.plan.keys), round_up(width_, kStep))) {}

// Copies of rows that are narrower than the products read leave the rest alone.
void DecodedRows::start() const {
  if (channels_ < width_ && !is_narrow())
    fill(copy_.data, lesser(kBlock, problem_.plan.keys) * copy_.stride, 0);
}

void DecodedRows::locate(int64_t b, int64_t head, int32_t key, int count, intptr_t* to) const {
  constexpr int kAtOnce = greater<int>(4, sizeof(Vec) / sizeof(int64_t));
  using Addresses = int64_t __attribute__((vector_size(kAtOnce * sizeof(int64_t))));
  const int64_t stride = tensor_.row * size_;
  Addresses steps = {};
  for (int i = 0; i < kAtOnce; ++i) steps[i] = i;
  steps *= stride;
  const auto put = [stride, &steps, to](int first, int end, intptr_t start) {
    Addresses next = start + steps;
    for (int i = first; i < end; i += kAtOnce, next += kAtOnce * stride) store(to + i, next);
  };
  const intptr_t base = reinterpret_cast<intptr_t>(tensor_.data) + head * tensor_.head * size_;
  const int64_t page_stride = tensor_.batch * size_;
  if (!problem_.kv.is_paged()) return put(0, count, base + b * page_stride + key * stride);
  const paged::PageTable table = problem_.kv.pages;
  int64_t entry = key / table.page_size;
  for (int first = 0, row = key % table.page_size; first < count; row = 0, ++entry) {
    const int64_t page = table.nearest(table.entries.integer(b, 0, 0, entry));
    const int end = first + lesser(count - first, table.page_size - row);
    put(first, end, base + page * page_stride + row * stride);
    first = end;
  }
}

void DecodedRows::find(const ScoreTile& score_tile) {
  const HeadGroup& at = score_tile.panel.head_group;
  if (score_tile.keys.consecutive)
    return locate(at.b, at.kv_head, score_tile.keys.row[0], score_tile.count(), rows_);
  const auto data = reinterpret_cast<intptr_t>(tensor_.data);
  for (int i = 0, count = score_tile.count(); i < count; ++i) {
    rows_[i] = data + problem_.kv.offset(tensor_, at.b, at.kv_head, score_tile.keys.row[i]) * size_;
  }
}

Stream DecodedRows::stream(const ScoreTile& score_tile) {
  const int count = score_tile.count();
  if (tensor_.column != 1 || channels_ < width_) {
    // What is read past a narrow row lies in the tensor as long as enough rows follow it.
    const bool rising = is_narrow() && tensor_.column == 1 && tensor_.row > 0 &&
                        score_tile.keys.consecutive && !problem_.kv.is_paged();
    const int64_t last = rising ? ceil_div<int64_t>(width_ - channels_, tensor_.row) : count;
    copy(score_tile, static_cast<int>(greater<int64_t>(count - last, 0)));
  }
  for (int i = 0; i < kSpareRows; ++i) rows_[count + i] = reinterpret_cast<intptr_t>(kZeros.data);
  return {rows_, count, width_, channels_};
}

// Replaces the rows from `first` on by copies.
void DecodedRows::copy(const ScoreTile& score_tile, int first) {
  const int64_t bytes = row_bytes();
  const int count = score_tile.count() - first;
  intptr_t* rows = rows_ + first;
  const Bytes room = {reinterpret_cast<char*>(copy_.data), greater(width_, stored_) * size_};
  const auto copy_with = [=](const auto& copy_row) __attribute__((always_inline)) {
    for (int key = 0; key < count; ++key)
      copy_row(room.data + key * room.stride, bytes_at(rows[key]));
  };
  const int64_t column = tensor_.column * size_;
  if (tensor_.column == 1 && bytes > 0) {
    with_short_copy<sizeof(Vec)>(bytes, copy_with);
  } else if (bytes > 0) {
    with_element(tensor_.dtype, [&]<class Element>(Element*) {
      constexpr int kSize = sizeof(Element);
      if (is_transposed() && score_tile.keys.consecutive && count >= kLanes &&
          bytes >= int64_t{sizeof(Vec)}) {
        return transpose_elements<kSize>({bytes_at(rows[0]), column}, room, stored_, count);
      }
      copy_with([width = int64_t{stored_}, column](char* to, const char* from) {
        for (int64_t c = 0; c < width; ++c) {
          __builtin_memcpy(to + c * kSize, from + c * column, kSize);
        }
      });
    });
  }
  for (int key = 0; key < count; ++key) {
    rows[key] = reinterpret_cast<intptr_t>(room.data + key * room.stride);
  }
}

void DecodedRows::list(const intptr_t* rows, int count, LineList& lines) const {
  if (is_one_run(rows, count)) {
    lines.add_run(rows[0], count * row_bytes());
  } else if (tensor_.column == 1) {
    // The rows of a page lie back to back, unless the heads of a token do.
    const bool in_pages =
        problem_.kv.is_paged() && tensor_.row == stored_ && !problem_.plan.key_rows;
    const int page = in_pages ? problem_.kv.pages.page_size : 1;
    const int run = lesser(page & -page, LineList::kLongestRun);
    lines.add_runs(ceil_div(count, run), run * row_bytes(),
                   [rows, run](int64_t i) { return rows[i * run]; });
  } else if (is_transposed()) {
    // Channels that are fetched together lie a quarter of the head apart, which is faster.
    const int64_t quarter = ceil_div(stored_, 4);
    const int64_t step = tensor_.column * size_;
    lines.add_runs(round_up(stored_, 4), count * size_, [&](int64_t run) {
      return rows[0] + lesser<int64_t>(run / 4 + run % 4 * quarter, stored_ - 1) * step;
    });
  }
}

void DecodedRows::list(const ScoreTile& score_tile, LineList& lines) const {
  list(rows_, score_tile.count(), lines);
}

void DecodedRows::list_following(const ScoreTile& score_tile, int abreast, LineList& lines) const {
  const Problem& p = problem_;
  const HeadGroup& at = score_tile.panel.head_group;
  const Span near = score_tile.panel.reach.near;
  Span slots = score_tile.slots;
  int64_t head = at.kv_head + 1;
  if (head % abreast == 0) {
    slots = overlap(near, {score_tile.slots.end, score_tile.slots.end + kBlock});
    if (!slots.empty()) {
      head -= abreast;
    } else if (!p.plan.key_rows) {
      slots = overlap(near, {near.begin, near.begin + kBlock});
    }
  }
  const int64_t b = at.b + head / p.kv_heads;
  const int count = slots.end - slots.begin;
  if (count <= 0 || b == p.batch) return;

  intptr_t rows[kBlock + kSums];
  if (p.plan.key_rows) {
    const int32_t* map = p.plan.key_rows.at(b, at.head) + slots.begin +
                         int64_t{score_tile.panel.slot[0]} * p.plan.selection.list_length;
    for (int i = 0; i < count; ++i) locate(b, head, map[i], 1, rows + i);
  } else {
    locate(b, head % p.kv_heads, slots.begin, count, rows);
  }
  list(rows, count, lines);
}

}  // namespace attention_grid::cpu::AG_TARGET
