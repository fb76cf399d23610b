#include "core/check.h"

#include <algorithm>
#include <cstdio>
#include <span>

#include "core/bad_argument.h"

namespace attention_grid {
namespace {

std::string describe(int64_t number) { return std::to_string(number); }

std::string describe(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float64", "bfloat16", "float16",
                                    "bool",    "int32",   "int64",    "int8"};
  return dtype <= DType::i8 ? kNames[static_cast<int>(dtype)] : "an unknown dtype";
}

std::string describe(Device device) {
  if (device == Device{}) return "cpu";
  if (device.kind > DeviceKind::cuda) return "an unknown device";
  return (device.kind == DeviceKind::cpu ? "cpu:" : "cuda:") + std::to_string(device.index);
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

std::string describe_strides(const View& view) {
  return "strides " + bracket(std::span(view.strides, view.rank)) + " for shape " +
         describe_shape(view);
}

bool fits(int64_t size, const Axis& axis) {
  return axis.size == Axis::kAny ? size >= 0 : size == axis.size;
}

}  // namespace

std::string describe_shape(const View& view) { return bracket(shape_of(view)); }

void Checker::fail(const char* name, const std::string& expectation,
                   const std::string& actual) const {
  throw BadArgument(op_, name, expectation, actual);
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

void Checker::rows(const char* name, const Extents& extents) const {
  const double count = static_cast<double>(extents.batch) * static_cast<double>(extents.heads) *
                       static_cast<double>(extents.rows);
  if (count > 0x1p40) fail(name, "be at most 2^40", count);
}

void Checker::check_memory(const char* name, const View& view, DTypes dtypes) const {
  if (!view) fail(name, "be a tensor", "none");
  if (view.rank > View::kMaxRank) fail(name, "have at most 5 axes", describe(view.rank));
  if (std::ranges::find(dtypes, view.dtype) == dtypes.end()) {
    const bool repeated = dtypes.size() == 2 && dtypes.begin()[0] == dtypes.begin()[1];
    fail(name, "be " + join(std::span(dtypes.begin(), repeated ? 1 : dtypes.size()), " or "),
         describe(view.dtype));
  }
  if (shapes_only()) return;
  if (view.device.kind > DeviceKind::cuda) fail(name, "be on cpu or cuda", describe(view.device));
  if (view.device != device_) fail(name, "be on " + describe(device_), describe(view.device));
  if (view.data == nullptr && has_elements(view)) fail(name, "have data", "a null pointer");
  if ((reinterpret_cast<std::uintptr_t>(view.data) & (size_of(view.dtype) - 1)) != 0) {
    fail(name, "be aligned to the size of its elements", "an unaligned pointer");
  }
}

void Checker::refuse_f64_on_cuda(const char* name, const View& view) const {
  if (device_.kind == DeviceKind::cuda && view.dtype == DType::f64) {
    fail(name, "be float32, bfloat16 or float16 on CUDA", "float64");
  }
}

void Checker::check_layout(const char* name, const View& view, Use use) const {
  const auto limit = [] { return "2^" + describe(kMaxElementBits) + " elements"; };
  if (has_too_many_elements(view)) fail(name, "have at most " + limit(), describe_shape(view));
  if (reaches_too_far(view)) fail(name, "span at most " + limit(), describe_strides(view));
  if (shapes_only() || !has_elements(view)) return;

  const bool written = use != Use::read;
  if (const std::optional<Collision> collision = written ? find_collision(view) : std::nullopt) {
    fail(name, "have an address for each element",
         collision->axis == collision->other ? "stride 0 on axis " + describe(collision->axis)
                                             : describe_strides(view));
  }
  const Footprint own = Footprint::of(view);
  for (const Passed& other : std::span(passed_, passed_count_)) {
    if (!(written || other.written) || !own.overlaps(other.footprint)) continue;
    if (use == Use::write_in_place && !other.written && own == other.footprint) continue;
    fail(written ? name : other.name, "have memory of its own",
         std::string("that of ") + (written ? other.name : name));
  }
  if (passed_count_ < kRemembered) passed_[passed_count_++] = {name, own, written};
}

Strided Checker::exactly(const char* name, const View& view, DTypes dtypes, Axes axes,
                         Use use) const {
  check_memory(name, view, dtypes);
  if (!std::ranges::equal(shape_of(view), axes, fits)) {
    fail(name, "have shape " + bracket(axes), describe_shape(view));
  }
  check_layout(name, view, use);
  Strided tensor{view.data, view.dtype};
  for (int axis = 0; axis < view.rank; ++axis) {
    tensor.*axes.begin()[axis].stride = view.strides[axis];
  }
  return tensor;
}

Strided Checker::input(const char* name, const View& view, DTypes dtypes, Axes axes) const {
  return exactly(name, view, dtypes, axes, Use::read);
}

Strided Checker::output(const char* name, const View& view, DTypes dtypes, Axes axes) const {
  return exactly(name, view, dtypes, axes, Use::write);
}

Strided Checker::output_in_place(const char* name, const View& view, DTypes dtypes,
                                 Axes axes) const {
  return exactly(name, view, dtypes, axes, Use::write_in_place);
}

Strided Checker::result(const char* name, const View& view, DTypes dtypes, Axes axes) const {
  return exactly(name, view, dtypes, axes, pass_ == Pass::forward ? Use::write : Use::read);
}

Strided Checker::stretched(const char* name, const View& view, DTypes dtypes, Axes axes,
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

Strided Checker::broadcast(const char* name, const View& view, DTypes dtypes, Axes axes,
                           int exact) const {
  const Strided tensor = stretched(name, view, dtypes, axes, exact);
  check_layout(name, view, Use::read);
  return tensor;
}

Strided Checker::gradient(const char* name, const View& view, DTypes dtypes, const View& of,
                          Axes axes) const {
  if (!of) fail(name, "be left out along with its input", "a tensor");
  const Strided tensor = stretched(name, view, dtypes, axes, 0);
  if (!std::ranges::equal(shape_of(view), shape_of(of))) {
    fail(name, "have the shape of its input, " + describe_shape(of), describe_shape(view));
  }
  check_layout(name, view, Use::write);
  return tensor;
}

}  // namespace attention_grid
