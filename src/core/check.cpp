#include "core/check.h"

#include <algorithm>
#include <cstdio>
#include <span>
#include <stdexcept>

namespace attention_grid {
namespace {

std::string describe(int64_t number) { return std::to_string(number); }

std::string describe(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float64", "bfloat16", "float16",
                                    "bool",    "int32",   "int64"};
  return dtype <= DType::i64 ? kNames[static_cast<int>(dtype)] : "an unknown dtype";
}

std::string describe(Device device) {
  return device.kind == DeviceKind::cpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

std::string describe(const Axis& axis) {
  return axis.size == Axis::kAny ? axis.name : std::string(axis.name) + "=" + describe(axis.size);
}

template <class Items>
std::string join(const Items& items, const char* separator) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : separator) + describe(item);
  return text;
}

template <class Items>
std::string bracket(const Items& items) {
  return std::string("[").append(join(items, ", ")).append("]");
}

std::span<const int64_t> shape_of(const View& view) {
  return {view.shape, static_cast<std::size_t>(view.rank)};
}

bool has_elements(const View& view) {
  return std::ranges::all_of(shape_of(view), [](int64_t size) { return size > 0; });
}

bool fits(int64_t size, const Axis& axis) {
  return axis.size == Axis::kAny ? size >= 0 : size == axis.size;
}

}  // namespace

std::string describe_shape(const View& view) { return bracket(shape_of(view)); }

void Checker::fail(const char* name, const std::string& expectation,
                   const std::string& actual) const {
  throw std::invalid_argument(std::string(op_) + ": " + name + " must " + expectation + ", got " +
                              actual);
}

void Checker::fail(const char* name, const std::string& expectation, double actual) const {
  char text[32];
  std::snprintf(text, sizeof text, "%.12g", actual);
  fail(name, expectation, text);
}

int32_t Checker::within(const char* name, int64_t value, int32_t low, int32_t high) const {
  if (value < low || value > high) {
    fail(name, "be between " + describe(low) + " and " + describe(high), describe(value));
  }
  return static_cast<int32_t>(value);
}

void Checker::check_memory(const char* name, const View& view, DTypes dtypes) const {
  if (!view) fail(name, "be a tensor", "none");
  if (view.rank > View::kMaxRank) fail(name, "have at most 5 axes", describe(view.rank));
  if (std::ranges::find(dtypes, view.dtype) == dtypes.end()) {
    const bool repeated = dtypes.size() == 2 && dtypes.begin()[0] == dtypes.begin()[1];
    fail(name, "be " + join(std::span(dtypes.begin(), repeated ? 1 : dtypes.size()), " or "),
         describe(view.dtype));
  }
  if (view.device != device_) fail(name, "be on " + describe(device_), describe(view.device));
  if (view.data == nullptr && has_elements(view)) fail(name, "have data", "a null pointer");
  if ((reinterpret_cast<std::uintptr_t>(view.data) & (size_of(view.dtype) - 1)) != 0) {
    fail(name, "be aligned to the size of its elements", "an unaligned pointer");
  }
}

void Checker::check_distinct(const char* name, const View& view) const {
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.strides[axis] == 0 && view.shape[axis] > 1 && has_elements(view)) {
      fail(name, "have an address for each element", "stride 0 on axis " + describe(axis));
    }
  }
}

Strided Checker::input(const char* name, const View& view, DTypes dtypes, Axes axes) const {
  check_memory(name, view, dtypes);
  if (!std::ranges::equal(shape_of(view), axes, fits)) {
    fail(name, "have shape " + bracket(axes), describe_shape(view));
  }
  Strided tensor{view.data, view.dtype};
  for (int axis = 0; axis < view.rank; ++axis) {
    tensor.*axes.begin()[axis].stride = view.strides[axis];
  }
  return tensor;
}

Strided Checker::output(const char* name, const View& view, DTypes dtypes, Axes axes) const {
  const Strided tensor = input(name, view, dtypes, axes);
  check_distinct(name, view);
  return tensor;
}

Strided Checker::broadcast(const char* name, const View& view, DTypes dtypes, Axes axes,
                           int exact) const {
  check_memory(name, view, dtypes);
  Strided tensor{view.data, view.dtype};
  bool valid = exact <= view.rank && view.rank <= static_cast<int>(axes.size());
  for (int axis = 0; valid && axis < view.rank; ++axis) {
    const Axis& wanted = axes.end()[axis - view.rank];
    const int64_t size = view.shape[axis];
    valid = fits(size, wanted) || (size == 1 && axis < view.rank - exact);
    if (size != 1) tensor.*wanted.stride = view.strides[axis];
  }
  if (!valid) {
    fail(name,
         exact == 0 ? "broadcast to " + bracket(axes)
                    : "have shape " + bracket(axes) + ", in which only B and H may be 1 or absent",
         describe_shape(view));
  }
  return tensor;
}

Strided Checker::gradient(const char* name, const View& view, DTypes dtypes, const View& of,
                          Axes axes) const {
  if (!of) fail(name, "be left out along with its input", "a tensor");
  const Strided tensor = broadcast(name, view, dtypes, axes);
  if (!std::ranges::equal(shape_of(view), shape_of(of))) {
    fail(name, "have the shape of its input, " + describe_shape(of), describe_shape(view));
  }
  check_distinct(name, view);
  return tensor;
}

}  // namespace attention_grid
