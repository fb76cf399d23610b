#include "support/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/portable.h"
#include "support/device.h"

namespace attention_grid::test {
namespace {

constexpr unsigned char kPoison = 0xFF;

// A 16-bit format from its definition, independent of the library's conversions.
struct HalfFormat {
  int fraction_bits;

  int infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }
  int least_exponent() const { return 2 - (1 << (14 - fraction_bits)); }

  double decode(uint16_t bits) const {
    const int magnitude = bits & 0x7FFF;
    const int binade = std::max((magnitude >> fraction_bits) - 1, 0);
    double value = std::ldexp(magnitude - (binade << fraction_bits),
                              binade + least_exponent() - fraction_bits);
    if (magnitude >= infinity()) value = magnitude == infinity() ? INFINITY : NAN;
    return bits == magnitude ? value : -value;
  }

  uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7FFF;
    int magnitude = infinity();
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), least_exponent());
      const double steps = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
      magnitude = std::min(
          magnitude, ((exponent - least_exponent()) << fraction_bits) + static_cast<int>(steps));
    }
    return static_cast<uint16_t>(magnitude | (std::signbit(value) ? 0x8000 : 0));
  }
};

HalfFormat format_of(DType dtype) { return {dtype == DType::bf16 ? 7 : 10}; }

template <class T>
T& as(unsigned char* address) {
  return *reinterpret_cast<T*>(address);
}

}  // namespace

Tensor::Tensor(DType dtype, const Shape& shape, Layout layout) {
  const int rank = static_cast<int>(shape.size());
  view_ = {nullptr, dtype, test_device(), rank};
  std::vector<int> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  if (layout == Layout::transposed && rank >= 2) std::swap(order[0], order[1]);
  if (layout == Layout::heads_inside && rank >= 3) std::swap(order[1], order[2]);

  int64_t extent = layout == Layout::stepped ? 2 : 1;
  for (const int axis : order) {
    view_.shape[axis] = shape[axis];
    view_.strides[axis] = extent;
    extent *= shape[axis];
  }
  int64_t start = layout == Layout::odd_offset ? 1 : 0;
  bytes_ = static_cast<std::size_t>((start + extent) * size_of(dtype));
  if (layout == Layout::expanded && rank >= 1) view_.strides[0] = 0;
  if (layout == Layout::reversed && rank >= 2 && extent > 0) {
    start = (shape[rank - 2] - 1) * view_.strides[rank - 2];
    view_.strides[rank - 2] *= -1;
  }
  if (bytes_ == 0) return;
  memory_.reset(static_cast<unsigned char*>(allocate_memory(bytes_)), free_memory);
  std::memset(memory_.get(), kPoison, bytes_);
  view_.data = memory_.get() + start * size_of(dtype);
}

Tensor::Tensor(DType dtype, const Shape& shape, const std::vector<double>& values)
    : Tensor(dtype, shape) {
  fill([&](const Index& index) { return values.at(row_major_offset(index)); });
}

int64_t Tensor::size() const {
  if (!view_) return 0;
  return std::accumulate(view_.shape, view_.shape + view_.rank, int64_t{1}, std::multiplies());
}

int64_t Tensor::row_major_offset(const Index& index) const {
  int64_t offset = 0;
  for (int axis = 0; axis < view_.rank; ++axis) {
    if (view_.shape[axis] != 1) offset = offset * view_.shape[axis] + index[axis + 4 - view_.rank];
  }
  return offset;
}

unsigned char* Tensor::address(const Index& index) const {
  int64_t offset = 0;
  for (int axis = 0; axis < view_.rank; ++axis) {
    if (view_.shape[axis] != 1) offset += index[axis + 4 - view_.rank] * view_.strides[axis];
  }
  return static_cast<unsigned char*>(view_.data) + offset * size_of(view_.dtype);
}

double Tensor::get(const Index& index) const {
  unsigned char* element = address(index);
  switch (view_.dtype) {
    case DType::f32:
      return as<float>(element);
    case DType::f64:
      return as<double>(element);
    case DType::boolean:
      return *element;
    case DType::i8:
      return as<int8_t>(element);
    case DType::i32:
      return as<int32_t>(element);
    case DType::i64:
      return static_cast<double>(as<int64_t>(element));
    default:
      return format_of(view_.dtype).decode(as<uint16_t>(element));
  }
}

void Tensor::set(const Index& index, double value) const {
  unsigned char* element = address(index);
  switch (view_.dtype) {
    case DType::f32:
      as<float>(element) = static_cast<float>(value);
      break;
    case DType::f64:
      as<double>(element) = value;
      break;
    case DType::boolean:
      *element = value != 0 ? 1 : 0;
      break;
    case DType::i8:
      as<int8_t>(element) = static_cast<int8_t>(static_cast<int64_t>(value));
      break;
    case DType::i32:
      as<int32_t>(element) = static_cast<int32_t>(value);
      break;
    case DType::i64:
      as<int64_t>(element) = static_cast<int64_t>(value);
      break;
    default:
      as<uint16_t>(element) = format_of(view_.dtype).encode(value);
  }
}

void Tensor::for_each(const std::function<void(const Index&)>& visit) const {
  Index sizes = {1, 1, 1, 1};
  std::copy_backward(view_.shape, view_.shape + std::max(view_.rank, 0), sizes.end());
  Index index = {};
  for (int64_t left = size(); left > 0; --left) {
    visit(index);
    for (int axis = 3; axis >= 0 && ++index[axis] == sizes[axis]; --axis) index[axis] = 0;
  }
}

const Tensor& Tensor::fill(const std::function<double(const Index&)>& value) const {
  for_each([&](const Index& index) { set(index, value(index)); });
  return *this;
}

std::vector<double> Tensor::values() const {
  std::vector<double> result;
  result.reserve(size());
  for_each([&](const Index& index) { result.push_back(get(index)); });
  return result;
}

bool Tensor::gaps_are_untouched() const {
  if (static_cast<std::size_t>(size() * size_of(view_.dtype)) == bytes_) return true;
  std::vector<unsigned char> copy(memory_.get(), memory_.get() + bytes_);
  for_each([&](const Index& index) {
    std::fill_n(copy.begin() + (address(index) - memory_.get()), size_of(view_.dtype), kPoison);
  });
  return std::ranges::all_of(copy, [](unsigned char byte) { return byte == kPoison; });
}

void* PoisoningAllocator::allocate(std::size_t bytes, Device /*device*/) {
  return std::memset(allocate_memory(bytes), kPoison, bytes);
}

void PoisoningAllocator::release(void* block, Device /*device*/) noexcept {
  synchronize();
  free_memory(block);
}

}  // namespace attention_grid::test
