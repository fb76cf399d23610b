#include "core/footprint.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace attention_grid {
namespace {

constexpr auto kMaxElements = static_cast<double>(int64_t{1} << kMaxElementBits);

double size_or_one(const View& view, int axis) {
  return static_cast<double>(greater<int64_t>(view.shape[axis], 1));
}

// Each stride continues where the smaller ones end, for some order of the axes.
bool is_solid(const View& view) {
  int64_t filled = 1;
  for (int round = 0; round < view.rank; ++round) {
    for (int axis = 0; axis < view.rank; ++axis) {
      if (std::abs(view.strides[axis]) == filled) filled *= view.shape[axis];
    }
  }
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] > 1 && std::abs(view.strides[axis]) >= filled) return false;
  }
  return true;
}

}  // namespace

bool has_elements(const View& view) {
  return std::all_of(view.shape, view.shape + view.rank, [](int64_t size) { return size > 0; });
}

bool has_too_many_elements(const View& view) {
  double elements = 1;
  for (int axis = 0; axis < view.rank; ++axis) elements *= size_or_one(view, axis);
  return elements > kMaxElements;
}

bool reaches_too_far(const View& view) {
  for (int axis = 0; axis < view.rank; ++axis) {
    const double stride = std::abs(static_cast<double>(view.strides[axis]));
    if (stride * size_or_one(view, axis) > kMaxElements) return true;
  }
  return false;
}

// Steps of a and of b first meet after b / gcd of the one and a / gcd of the other.
std::optional<Collision> find_collision(const View& view) {
  if (!has_elements(view)) return {};
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    const int64_t a = std::abs(view.strides[axis]);
    if (a == 0) return Collision{axis, axis};
    for (int other = 0; other < axis; ++other) {
      const int64_t b = std::abs(view.strides[other]);
      if (view.shape[other] == 1 || b >= a * view.shape[axis] || a >= b * view.shape[other]) {
        continue;
      }
      const int64_t common = std::gcd(a, b);
      if (b / common < view.shape[axis] && a / common < view.shape[other]) {
        return Collision{other, axis};
      }
    }
  }
  return {};
}

Footprint Footprint::of(const View& view) {
  const auto first = reinterpret_cast<std::uintptr_t>(view.data);
  Footprint result{first, first, first + size_of(view.dtype), is_solid(view), 0};
  for (int axis = 0; axis < view.rank; ++axis) {
    const int64_t reach = view.strides[axis] * (view.shape[axis] - 1) * size_of(view.dtype);
    (reach < 0 ? result.begin : result.end) += reach;
    result.order = result.order * 0x9E3779B97F4A7C15U + reach;
  }
  return result;
}

bool Footprint::overlaps(const Footprint& other) const {
  const auto covers = [](const Footprint& a, const Footprint& b) {
    return a.solid && a.begin <= b.first && b.first < a.end;
  };
  return first == other.first || covers(*this, other) || covers(other, *this) ||
         (solid && other.solid && begin < other.end && other.begin < end);
}

}  // namespace attention_grid
