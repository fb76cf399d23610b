#include "ops/schemas/shape.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace attention_grid::schema {
namespace {

// Unsigned, so that an absurd size wraps around and reaches the op that refuses it.
std::uint64_t bits(const Size& size) { return static_cast<std::uint64_t>(size.value); }

Size combine(const Size& a, char sign, const Size& b, std::uint64_t value) {
  const Symbol* symbol = a.symbol ? a.symbol.get() : b.symbol.get();
  return {static_cast<std::int64_t>(value), symbol ? symbol->combine(a, sign, b) : nullptr};
}

}  // namespace

Size operator+(const Size& a, const Size& b) { return combine(a, '+', b, bits(a) + bits(b)); }
Size operator-(const Size& a, const Size& b) { return combine(a, '-', b, bits(a) - bits(b)); }
Size operator*(const Size& a, const Size& b) { return combine(a, '*', b, bits(a) * bits(b)); }
Size operator/(const Size& a, const Size& b) {
  return b.value > 0 ? combine(a, '/', b, bits(a) / bits(b)) : 0;
}

Shape::Shape(DType dtype, std::initializer_list<Size> sizes)
    : dtype(dtype), rank(static_cast<int>(sizes.size())) {
  std::ranges::copy(sizes, this->sizes);
}

View Shape::view() const {
  View view{nullptr, dtype, {}, rank};
  for (int axis = 0; axis < rank; ++axis) {
    view.shape[axis] = std::max<std::int64_t>(sizes[axis].value, 0);
  }
  return view;
}

std::array<int, View::kMaxRank> memory_order(const View& like) {
  std::array<int, View::kMaxRank> order{};
  std::iota(order.begin(), order.end(), 0);
  // An axis that is expanded or of size 1 says nothing about the order, and keeps its place.
  const auto moves = [&](int axis) { return like.shape[axis] > 1 && like.strides[axis] > 0; };
  for (int i = 0; i < like.rank - 1; ++i) {
    for (int j = i + 1; moves(i) && j < like.rank - 1; ++j) {
      if (moves(j) && like.strides[order[j]] > like.strides[order[i]])
        std::swap(order[i], order[j]);
    }
  }
  return order;
}

void lay_out(View& view, const View& like) {
  const auto order = memory_order(like);
  std::uint64_t stride = 1;
  for (int i = view.rank - 1; i >= 0; --i) {
    view.strides[order[i]] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::uint64_t>(view.shape[order[i]], 1);
  }
}

}  // namespace attention_grid::schema
