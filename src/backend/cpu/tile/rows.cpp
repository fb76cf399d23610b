#include "backend/cpu/tile/rows.h"

#include "backend/cpu/simd/elements.h"
#include "problem/attention/problem.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// All 0 for finite x, and those of a NaN otherwise.
AG_INLINE Ints non_finite_bits(Vec x) {
  return bit_cast<Ints>(x - x);  // NOLINT(misc-redundant-expression)
}

/// Visits the rows a vector at a time: `whole(row, column, pointer)` where the elements lie side by
/// side, and else `part(row, column, count, at)`, in which at(i) is the element of lane i.
/// If `Overlaps`, a row's last few elements go with those before them, after a part of none.
template <class Element, bool Overlaps = true>
AG_INLINE void for_each_vector(const Rows& rows, const auto& whole, const auto& part) {
  const int width = rows.width;
  const int count = rows.count;
  const int64_t step = rows.tensor.column;
  const int32_t* columns = rows.columns;
  const int64_t* offsets = rows.offsets;
  if (width == 0) return;
  const int adjacent = step == 1 && columns == nullptr ? width - width % kLanes : 0;
  Element* data = static_cast<Element*>(rows.tensor.data) + rows.first_column * step;
  // Rows are short, so each kind of column gets a loop over the rows with nothing else in it.
  constexpr int kWays = 4;
  const int64_t unrolled = adjacent - adjacent % (kWays * kLanes);
  // The processor runs ahead of adjacent rows by itself, but not of scattered ones.
  constexpr int kAhead = 12;
  const bool scattered =
      count > 1 && offsets[count - 1] - offsets[0] != (count - 1) * int64_t{width};
  for (int64_t row = 0; row < count && adjacent > 0; ++row) {
    Element* start = data + offsets[row];
    if (scattered && row + kAhead < count) {
      const auto later = reinterpret_cast<intptr_t>(data + offsets[row + kAhead]);
      for (int64_t byte = 0; byte < adjacent * int64_t{sizeof(Element)}; byte += kCacheLine) {
        prefetch(later + byte);
      }
    }
    int64_t c = 0;
    for (; c < unrolled; c += kWays * kLanes) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kWays * kLanes; i += kLanes) whole(row, c + i, start + c + i);
    }
    for (; c < adjacent; c += kLanes) whole(row, c, start + c);
  }
  for (int row = 0; row < count && adjacent < width; ++row) {
    Element* start = data + offsets[row];
    if (Overlaps && adjacent > 0) {
      part(row, adjacent, 0, [start](int /*lane*/) -> Element& { return *start; });
      whole(row, width - kLanes, start + width - kLanes);
      continue;
    }
    for (int c = adjacent; c < width; c += kLanes) {
      part(row, c, lesser(kLanes, width - c), [&](int lane) -> Element& {
        return start[(columns == nullptr ? c + lane : columns[c + lane]) * step];
      });
    }
  }
}

/// In a transposed tensor, the rows lie side by side. Calls `square(row, column, count, pointer)`
/// for kLanes of them and `count` columns at a time, as far as they do, and returns the other rows.
template <class Element>
AG_INLINE Rows for_each_square(const Rows& rows, const auto& square) {
  const int64_t step = rows.tensor.column;
  if (step == 1 || rows.columns != nullptr || rows.width == 0) return rows;
  int done = 0;
  while (done < rows.count && rows.offsets[done] == rows.offsets[0] + done) ++done;
  done -= done % kLanes;
  Element* data = static_cast<Element*>(rows.tensor.data) + rows.first_column * step;
  for (int c = 0; c < rows.width; c += kLanes) {
    for (int row = 0; row < done; row += kLanes)
      square(row, c, lesser(kLanes, rows.width - c), data + rows.offsets[row] + c * step);
  }
  return {rows.tensor, rows.offsets + done, rows.count - done, rows.width, rows.first_column};
}

/// Whether each row is less than a vector, whose elements lie side by side.
AG_INLINE bool is_narrow(const Rows& rows) {
  return 0 < rows.width && rows.width < kLanes && rows.tensor.column == 1 &&
         rows.columns == nullptr;
}

template <class Element>
AG_INLINE void for_each_row(Rows rows, const auto& body) {
  Element* data = static_cast<Element*>(rows.tensor.data) + rows.first_column;
  for (int row = 0; row < rows.count; ++row) body(row, data + rows.offsets[row], rows.width);
}

Real zero_row[kMaxHeadDim] = {};

}  // namespace

const Tile kZeros = {zero_row, 0};

__attribute__((flatten)) bool load_rows(const Rows& rows, Tile to) {
  Ints seen = {};
  const auto put = [&seen](Real* at, Vec x) {
    seen |= non_finite_bits(x);
    store(at, x);
  };
  with_element(rows.tensor.dtype, [&]<class Element>(Element*) {
    if (is_narrow(rows)) {
      return for_each_row<Element>(rows, [put, to](int row, const Element* from, int count) {
        put(to[row], read_first(from, count));
      });
    }
    const Rows rest =
        for_each_square<Element>(rows, [&](int row, int c, int count, const Element* from) {
          Vec square[kLanes];
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i)
            square[i] = i < count ? read(from + i * rows.tensor.column) : Vec{};
          transpose(square);
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) put(to[row + i] + c, square[i]);
        });
    const Tile tile = to.from(rows.count - rest.count);
    for_each_vector<Element>(
        rest,
        [put, tile](int64_t row, int64_t c, const Element* from) {
          put(tile[row] + c, read(from));
        },
        [put, tile](int row, int c, int count, const auto& at) {
          Element lanes[kLanes] = {};
          for (int lane = 0; lane < count; ++lane) lanes[lane] = at(lane);
          put(tile[row] + c, read(lanes));
        });
  });
  return !any(seen);
}

__attribute__((flatten)) void store_rows(Tile from, const Rows& rows, const Real* factors) {
  const auto values_from = [from, factors](int first) {
    return [tile = from.from(first), own = factors == nullptr ? nullptr : factors + first](
               int64_t row, int64_t c) {
      return load(tile[row] + c) * (own == nullptr ? 1 : own[row]);
    };
  };
  with_element(rows.tensor.dtype, [&]<class Element>(Element*) {
    if (is_narrow(rows)) {
      return for_each_row<Element>(rows, [value = values_from(0)](int row, Element* to, int count) {
        write_first(to, count, value(row, 0));
      });
    }
    const Rows rest = for_each_square<Element>(rows, [&](int row, int c, int count, Element* to) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = values_from(row)(i, c);
      transpose(square);
      for (int i = 0; i < count; ++i) write(to + i * rows.tensor.column, square[i]);
    });
    const auto value = values_from(rows.count - rest.count);
    for_each_vector<Element>(
        rest, [value](int64_t row, int64_t c, Element* to) { write(to, value(row, c)); },
        [value](int row, int c, int count, const auto& at) {
          Element lanes[kLanes];
          write(lanes, value(row, c));
          for (int lane = 0; lane < count; ++lane) at(lane) = lanes[lane];
        });
  });
}

__attribute__((flatten)) void add_rows(Tile from, const Rows& rows, Real factor) {
  for_each_vector<Real, false>(
      rows,
      [=](int64_t row, int64_t c, Real* to) { store(to, load(to) + load(from[row] + c) * factor); },
      [=](int row, int c, int count, const auto& at) {
        for (int lane = 0; lane < count; ++lane) at(lane) += from[row][c + lane] * factor;
      });
}

void copy_rows(Tile from, Tile to, int rows, int columns) {
  for (int row = 0; row < rows; ++row) {
    for (int c = 0; c < columns; c += kLanes) store(to[row] + c, load(from[row] + c));
  }
}

void transpose(Tile from, Tile to, int rows, int columns) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int c = 0; c < columns; c += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load(from[row + i] + c);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to[c + i] + row, square[i]);
    }
  }
}

bool clear_non_finite(Tile tile, int rows, int columns) {
  Ints seen = {};
  for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 4
    for (int c = 0; c < columns; c += kLanes) seen |= non_finite_bits(load(tile[row] + c));
  }
  if (!any(seen)) return false;
  for (int row = 0; row < rows; ++row) {
    for (int c = 0; c < columns; c += kLanes) {
      const Vec x = load(tile[row] + c);
      store(tile[row] + c, is_finite(x) ? x : Vec{});
    }
  }
  return true;
}

}  // namespace attention_grid::cpu::AG_TARGET
