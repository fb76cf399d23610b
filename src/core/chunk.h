// Pieces of tensor rows, held in the accumulator type by one call of a body.
#pragma once

#include <type_traits>

#include "core/reals.h"

namespace attention_grid {

template <DType kDType>
using RealFor = std::conditional_t<kDType == DType::f64, double, float>;

/// Calls `function.template operator()<dtype>()` for a floating dtype.
template <class Function>
void with_dtype(DType dtype, const Function& function) {
  switch (dtype) {
    case DType::f64:
      return function.template operator()<DType::f64>();
    case DType::bf16:
      return function.template operator()<DType::bf16>();
    case DType::f16:
      return function.template operator()<DType::f16>();
    default:
      return function.template operator()<DType::f32>();
  }
}

/// Row number `row` of a [batch, heads, rows, columns] tensor, counted over its first three axes.
struct RowIndex {
  int64_t b;
  int64_t h;
  int64_t i;

  AG_INLINE RowIndex(Extents extents, int64_t row)
      : b(row / extents.rows / extents.heads),
        h(row / extents.rows - b * extents.heads),
        i(row % extents.rows) {}

  AG_INLINE int64_t in(const Strided& tensor, int64_t column = 0) const {
    return tensor.offset(b, h, i, column);
  }
};

/// A CPU thread takes enough columns for its vector loops, and a GPU thread 16 bytes.
template <DType kDType, bool kOnHost>
class Chunk {
 public:
  using Real = RealFor<kDType>;
  static constexpr int kSize = kOnHost ? 128 : 16 / size_of(kDType);

  /// A row of no columns still has one chunk, which can write what belongs to the whole row.
  AG_INLINE static int64_t per_row(Extents extents) {
    return greater<int64_t>(1, ceil_div<int64_t>(extents.columns, kSize));
  }

  AG_INLINE Chunk(Extents extents, int64_t row, int64_t piece)
      : row_(extents, row),
        first_(piece * kSize),
        count_(static_cast<int>(lesser<int64_t>(kSize, extents.columns - first_))) {}

  AG_INLINE const RowIndex& row() const { return row_; }

  /// Calls `use(column, value)` for each of the chunk's columns, counted from 0.
  template <class Use>
  AG_INLINE void read(const Strided& tensor, const Use& use) const {
    Element* source = address(tensor);
    if (is_one_access(tensor)) {
      Whole whole = *reinterpret_cast<const Whole*>(source);
      for (int i = 0; i < kSize; ++i) use(i, load_real<Real>({whole.elements, kDType}, i));
      return;
    }
    for_each_column([&](int i) { use(i, load_real<Real>({source, kDType}, i * tensor.column)); });
  }

  /// Stores `value(column)` in each.
  template <class Value>
  AG_INLINE void write(const Strided& tensor, const Value& value) const {
    Element* target = address(tensor);
    if (is_one_access(tensor)) {
      Whole whole;
      for (int i = 0; i < kSize; ++i) store_real<Real>({whole.elements, kDType}, i, value(i));
      *reinterpret_cast<Whole*>(target) = whole;
      return;
    }
    for_each_column([&](int i) {
      store_real<Real>({target, kDType}, i * tensor.column, value(i));
    });
  }

  /// On a GPU the loop has a fixed length, so that arrays which it indexes stay in registers.
  template <class Visit>
  AG_INLINE void for_each_column(const Visit& visit) const {
    for (int i = 0; i < (kOnHost ? count_ : kSize); ++i) {
      if (kOnHost || i < count_) visit(i);
    }
  }

 private:
  using Element = std::conditional_t<size_of(kDType) == 2, uint16_t, Real>;

  struct alignas(16) Whole {
    Element elements[kSize];
  };

  AG_INLINE Element* address(const Strided& tensor) const {
    return count_ == 0 ? nullptr : static_cast<Element*>(tensor.data) + row_.in(tensor, first_);
  }

  AG_INLINE bool is_one_access(const Strided& tensor) const {
    return !kOnHost && count_ == kSize && tensor.column == 1 &&
           reinterpret_cast<std::uintptr_t>(address(tensor)) % 16 == 0;
  }

  RowIndex row_;
  int64_t first_;
  int count_;
};

}  // namespace attention_grid
