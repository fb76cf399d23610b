#include "backend/cpu/tile/pairs.h"

#ifdef AG_PAIRS
namespace attention_grid::cpu::AG_TARGET {
namespace {

/// The elements of a vector. The last vector of a row may overlap the one before it.
constexpr int kElements = 2 * kLanes;

AG_INLINE bool is_copied(const Rows& rows) {
  return rows.tensor.dtype == DType::bf16 && rows.tensor.column == 1 && rows.columns == nullptr &&
         rows.width >= kElements && rows.width % 2 == 0;
}

AG_INLINE const int16_t* elements_of(const Rows& rows) {
  return static_cast<const int16_t*>(rows.tensor.data) + rows.first_column;
}

}  // namespace

bool copy_column_pairs(const Rows& rows, Tile to) {
  if (!is_copied(rows)) return false;
  const int16_t* data = elements_of(rows);
  const int64_t* offsets = rows.offsets;
  const int64_t last = rows.width - kElements;
  for (int row = 0, count = rows.count; row < count; ++row) {
    const int16_t* from = data + offsets[row];
    Real* pairs = to[row];
    int64_t c = 0;
    for (; c < last; c += kElements) store(pairs + c / 2, load(from + c));
    if (c != last) store(pairs + c / 2, Vec{});
    store(pairs + last / 2, load(from + last));
  }
  return true;
}

bool copy_row_pairs(const Rows& rows, Tile to) {
  if (!is_copied(rows)) return false;
  const int16_t* data = elements_of(rows);
  const int64_t* offsets = rows.offsets;
  const int64_t last = rows.width - kElements;
  Shorts margins = {};  // Negative once a magnitude has exceeded the largest finite one.
  for (int row = 0, count = rows.count; row < count; row += 2) {
    const int16_t* even = data + offsets[row];
    const int16_t* odd =
        row + 1 < count ? data + offsets[row + 1] : reinterpret_cast<const int16_t*>(kZeros.data);
    Real* pairs = to[row / 2];
    const auto copy = [&](int64_t c) __attribute__((always_inline)) {
      const auto x = load<Shorts>(even + c);
      const auto y = load<Shorts>(odd + c);
      margins |= (0x7F7F - (x & 0x7FFF)) | (0x7F7F - (y & 0x7FFF));
      store(pairs + c, interleave<0>(x, y));
      store(pairs + c + kLanes, interleave<1>(x, y));
    };
    for (int64_t c = 0; c < last; c += kElements) copy(c);
    if (last % kLanes != 0) store(pairs + (last + kElements) / kLanes * kLanes, Vec{});
    copy(last);
  }
  return !any(bit_cast<Ints>(margins >> 15));
}

}  // namespace attention_grid::cpu::AG_TARGET
#endif
