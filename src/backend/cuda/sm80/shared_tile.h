// A matrix in shared memory, and the copies that a whole block makes into and out of it.
#pragma once

#include <type_traits>

#include "backend/cuda/common/elements.h"
#include "backend/cuda/ptx/copy.h"

namespace attention_grid::cuda::sm80 {

template <DType kType>
using Element = std::conditional_t<kType == DType::f32, float, uint16_t>;

template <class T>
struct Row {
  T* data;
  bool exists;
};

/// The rows of one head of a tensor with aligned rows, in slot order.
template <class T>
struct SlotRows {
  T* data;
  const int32_t* rows;  ///< From slot to row; null for the identity.
  int32_t count;        ///< Of slots; positive.
  int32_t stride;       ///< In bytes.
  int32_t columns;

  SlotRows() = default;

  AG_DEVICE SlotRows(const Strided& x, int64_t b, int32_t h, const int32_t* row_map,
                     int32_t slot_count, int32_t width)
      : data(x.at<T>(b, h)),
        rows(row_map),
        count(slot_count),
        stride(static_cast<int32_t>(x.row * static_cast<int64_t>(sizeof(T)))),
        columns(width) {}

  AG_DEVICE SlotRows from_column(int32_t first) const {
    SlotRows rest = *this;
    rest.data += first;
    rest.columns -= first;
    return rest;
  }

  AG_DEVICE T* row(int32_t index) const {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(data) + int64_t{index} * stride);
  }

  AG_DEVICE Row<T> at(int32_t slot) const {
    const int32_t safe = lesser(slot, count - 1);
    return {row(rows != nullptr ? ptx::load_constant(rows + safe) : safe), slot < count};
  }
};

/// Returns when the copies that any thread of the block started have landed.
AG_DEVICE void finish_copies() {
  ptx::wait_for_copies();
  __syncthreads();
}

/// Cut into panels 128 bytes wide. Within a panel's row, the 16-byte piece n lies at n ^ (row % 8),
/// so that the eight rows that ldmatrix reads at once fall into different banks.
template <DType kDType, int kRowCount, int kColumnCount>
struct alignas(128) SharedTile {
  static constexpr DType kType = kDType;
  using T = Element<kType>;
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kPiece = 16 / sizeof(T);  ///< Columns.
  static constexpr int kPanels = kColumns / kPiece / 8;

  Words pieces[kPanels][kRows][8];

  AG_DEVICE Words& piece(uint32_t row, uint32_t column) {
    return pieces[column / kPiece / 8][row][(column / kPiece ^ row) % 8];
  }

  AG_DEVICE uint32_t& word(uint32_t row, uint32_t column) {
    return piece(row, column).word[column % kPiece * sizeof(T) / 4];
  }

  /// Calls `visit(piece, address, exists)` for this thread's share of the pieces. `row_at(r)` is
  /// the Row in global memory that goes with row r; its columns from `columns` on do not exist.
  template <int kThreads, class RowAt, class Visit>
  AG_DEVICE void share(const RowAt& row_at, int32_t columns, const Visit& visit) {
    constexpr int kStep = kThreads / 8;
    const int first_row = static_cast<int>(threadIdx.x / 8);
    const int first_column = static_cast<int>(threadIdx.x % 8) * kPiece;
    // The rows come first, so that the reads of a row map overlap.
    decltype(row_at(0)) rows[kRows / kStep];
    AG_UNROLL
    for (int n = 0; n < kRows / kStep; ++n) rows[n] = row_at(first_row + n * kStep);
    Words* first = &pieces[0][0][0] + (threadIdx.x ^ threadIdx.x / 8 % 8);
    AG_UNROLL
    for (int n = 0; n < kRows / kStep; ++n) {
      AG_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const int column = panel * 8 * kPiece;
        visit(first[(panel * kRows + n * kStep) * 8], rows[n].data + first_column + column,
              rows[n].exists && first_column < columns - column);
      }
    }
  }

  /// Starts to copy rows in. What does not exist becomes 0.
  template <int kThreads, class RowAt>
  AG_DEVICE void load(const RowAt& row_at, int32_t columns) {
    share<kThreads>(row_at, columns, [](Words& to, const T* from, bool exists) {
      ptx::copy_async(ptx::shared_address(&to), from, exists);
    });
  }

  /// Starts to copy the slots from `first` on. Row r becomes 0 if bit r of `skipped` is set.
  template <int kThreads>
  AG_DEVICE void load_slots(const SlotRows<const T> from, int32_t first, uint64_t skipped = 0) {
    if (from.rows == nullptr && first + kRows <= from.count && from.columns >= kColumns &&
        skipped == 0) {
      const auto row_at = [&](int row) { return Row<const T>{from.row(first + row), true}; };
      return share<kThreads>(row_at, kColumns, [](Words& to, const T* address, bool /*exists*/) {
        ptx::copy_async(ptx::shared_address(&to), address);
      });
    }
    const auto row_at = [&](int row) {
      const Row<const T> found = from.at(first + row);
      return Row<const T>{found.data, found.exists && (skipped >> row % 64 & 1) == 0};
    };
    load<kThreads>(row_at, from.columns);
  }

  template <int kThreads, class RowAt>
  AG_DEVICE void store(const RowAt& row_at, int32_t columns) {
    share<kThreads>(row_at, columns, [](const Words& from, T* to, bool exists) {
      if (exists) *reinterpret_cast<Words*>(to) = from;
    });
  }

  /// Replaces each word by `change(row, word)`.
  template <int kThreads, class Change>
  AG_DEVICE void rewrite(const Change& change) {
    AG_NO_UNROLL
    for (uint32_t n = threadIdx.x; n < kPanels * kRows * 8; n += kThreads) {
      Words& stored = pieces[n / 8 / kRows][n / 8 % kRows][n % 8];
      Words words = stored;
      AG_UNROLL
      for (uint32_t& word : words.word) word = change(n / 8 % kRows, word);
      stored = words;
    }
  }
};

}  // namespace attention_grid::cuda::sm80
