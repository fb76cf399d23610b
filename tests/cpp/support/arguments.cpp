#include "support/arguments.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/portable.h"

namespace attention_grid::test {
namespace {

// The ways to spoil a tensor. From kNoData on, they make a view that describes no memory.
enum Way : uint8_t {
  kLeftOut,
  kOtherDType,
  kFewerAxes,
  kMoreAxes,
  kNoLength,
  kLengthOne,
  kShorter,
  kLonger,
  kPast31Bits,
  kPast32Bits,
  kNegativeEntry,
  kLargeEntry,
  kHugeEntry,
  kLowestEntry,
  kRepeatedElements,
  kSharedMemory,
  kNoData,
  kUnaligned,
  kUnknownDType,
  kUnknownDevice,
  kTooManyAxes,
  kNegativeLength,
  kOverflowingLength,
  kOverflowingStride,
};
static_assert(kOverflowingStride + 1 == Arguments::kWays);

constexpr int64_t kLongestStored = 100'000;

bool is_float(DType type) { return type <= DType::f16; }

void spoil_shape(Shape& shape, int way, int axis) {
  if (way == kFewerAxes) shape.erase(shape.begin() + axis);
  if (way == kMoreAxes && shape.size() < 4) shape.insert(shape.begin() + axis, 2);
  if (way == kNoLength) shape[axis] = 0;
  if (way == kLengthOne) shape[axis] = 1;
  if (way == kShorter) shape[axis] = std::max<int64_t>(shape[axis] - 1, 0);
  if (way == kLonger) ++shape[axis];
  if (way == kPast31Bits) shape[axis] += int64_t{1} << 31;
  if (way == kPast32Bits) shape[axis] += int64_t{1} << 32;
}

double spoiled_entry(int way, DType type) {
  const double huge = type == DType::i32 ? 0x1p31 - 1 : 0x1p63 - 1024;
  if (way == kNegativeEntry) return -1;
  if (way == kLargeEntry) return is_float(type) ? NAN : type == DType::i32 ? 1000 : 0x1p32 + 1;
  if (way == kHugeEntry) return is_float(type) ? INFINITY : huge;
  return is_float(type) ? -INFINITY : type == DType::i32 ? -0x1p31 : -0x1p63;
}

}  // namespace

Arguments::Arguments(uint64_t seed, AxisSizes sizes, DType dtype, bool strided,
                     std::vector<Spoil> spoils)
    : sizes(sizes),
      dtype(dtype),
      wide(accumulator_dtype(dtype)),
      random_(seed),
      layouts_(seed + 1),
      strided_(strided),
      spoils_(std::move(spoils)) {}

int Arguments::next(const char* name) {
  const auto found = std::ranges::find(spoils_, count(), &Spoil::argument);
  names_.emplace_back(name);
  if (found == spoils_.end()) return -1;
  history_ += std::string(name) + " in way " + std::to_string(found->way) + "; ";
  return found->way % kWays;
}

View Arguments::tensor(const char* name, DType type, Shape shape, Use use,
                       const std::function<double(int64_t)>& value) {
  const int way = next(name);
  const int axis = random_.between(0, static_cast<int>(shape.size()) - 1);
  if (way == kLeftOut) return {};
  if (way == kOtherDType) type = DType((static_cast<int>(type) + random_.between(1, 6)) % 7);
  spoil_shape(shape, way, axis);

  Shape stored = shape;
  for (int64_t& size : stored) size = size > kLongestStored ? 1 : size;
  const bool any_layout = strided_ && way != kRepeatedElements;
  const Tensor tensor(type, stored, any_layout ? Layout(layouts_.between(0, 5)) : Layout{});
  const bool has_entry = way >= kNegativeEntry && way <= kLowestEntry && use == Use::read;
  const int64_t place = random_.between(0, std::max(static_cast<int>(tensor.size()) - 1, 0));
  int64_t index = 0;
  tensor.fill([&](const Index&) {
    const double drawn = value(index);
    return index++ == place && has_entry ? spoiled_entry(way, type) : drawn;
  });

  View view = tensor;
  for (int i = 0; i < view.rank; ++i) {
    view.strides[i] = std::exchange(view.shape[i], shape[i]) == shape[i] ? view.strides[i] : 0;
  }
  if (tensor.size() > 0 && way >= kRepeatedElements) spoil_view(view, way, axis, use);
  tensors_.emplace_back(tensor, use);
  return view;
}

void Arguments::spoil_view(View& view, int way, int axis, Use use) {
  bool invalid = way >= kNoData;
  if (way == kRepeatedElements && view.shape[axis] > 1) {
    const bool last = axis + 1 == view.rank || view.shape[view.rank - 1] == 1;
    view.strides[axis] = last || random_.chance(0.5) ? 0 : 1;
    invalid = use != Use::read;
  }
  if (way == kSharedMemory && use == Use::write && !in_place_) {
    for (const auto& [other, other_use] : tensors_) {
      if (other.view().dtype != view.dtype || other_use == Use::update) continue;
      if (other.shape() != Shape(view.shape, view.shape + view.rank)) continue;
      view = other;
      invalid = true;
    }
  }
  if (way == kNoData) view.data = nullptr;
  if (way == kUnaligned) view.data = static_cast<char*>(view.data) + (size_of(view.dtype) > 1);
  if (way == kUnaligned) invalid = size_of(view.dtype) > 1;
  if (way == kUnknownDType) view.dtype = DType{99};
  if (way == kUnknownDevice) view.device.kind = DeviceKind{99};
  if (way == kTooManyAxes) view.rank = random_.pick({6, 1000, INT32_MAX});
  if (way == kNegativeLength) view.shape[axis] = random_.pick<int64_t>({-1, -2, INT64_MIN});
  if (way == kOverflowingLength) view.shape[axis] = random_.pick({INT64_MAX, INT64_MAX / 2 + 1});
  if (way == kOverflowingStride) view.strides[axis] = random_.pick({INT64_MAX, INT64_MIN});
  if (invalid) invalid_.push_back(names_.back());
}

View Arguments::input(const char* name, DType type, const Shape& shape, int64_t high) {
  const int most = static_cast<int>(std::clamp<int64_t>(high, 0, 1000));
  return tensor(name, type, shape, Use::read, [&](int64_t) -> double {
    if (type == DType::boolean) return random_.chance(0.75);
    return is_float(type) ? 0.25 + random_.between(0, 63) / 64.0 : random_.between(0, most);
  });
}

View Arguments::rising(const char* name, const Shape& shape, int64_t step) {
  return tensor(name, DType::i64, shape, Use::read,
                [=](int64_t index) { return static_cast<double>(index * step); });
}

View Arguments::output(const char* name, DType type, const Shape& shape) {
  return tensor(name, type, shape, Use::write, [&](int64_t) { return strided_ ? 777 : 0; });
}

View Arguments::opaque(const char* name, DType type, const Shape& shape) {
  return tensor(name, type, shape, Use::opaque, [](int64_t) { return 777; });
}

View Arguments::updated(const char* name, DType type, const Shape& shape) {
  return tensor(name, type, shape, Use::update, [&](int64_t) { return random_.uniform(); });
}

double Arguments::number(const char* name, double value) {
  constexpr double kNumbers[] = {NAN,   INFINITY, -INFINITY, 0,    -1,   1,
                                 1e-30, 1e-310,   1e30,      3e38, 1e308};
  const int way = next(name);
  if (way < 0) return value;
  const double spoiled = kNumbers[way % std::size(kNumbers)];
  if (std::isnan(spoiled)) invalid_.emplace_back(name);
  return spoiled;
}

int64_t Arguments::integer(const char* name, int64_t value) {
  constexpr int64_t kIntegers[] = {0,
                                   1,
                                   -1,
                                   2,
                                   3,
                                   1000,
                                   (1 << 30) - 1024,
                                   1 << 30,
                                   INT32_MAX,
                                   INT32_MIN,
                                   int64_t{1} << 32,
                                   (int64_t{1} << 32) + 2,
                                   INT64_MAX,
                                   INT64_MIN};
  const int way = next(name);
  return way < 0 ? value : kIntegers[way % std::size(kIntegers)];
}

std::vector<std::vector<double>> Arguments::values(bool results_only) const {
  std::vector<std::vector<double>> all;
  for (const auto& [tensor, use] : tensors_) {
    if (!results_only || use == Use::write || use == Use::update) all.push_back(tensor.values());
  }
  return all;
}

bool Arguments::gaps_are_untouched() const {
  return std::ranges::all_of(tensors_, [](const auto& x) { return x.first.gaps_are_untouched(); });
}

}  // namespace attention_grid::test
