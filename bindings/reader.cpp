#include "reader.h"

#include <algorithm>
#include <stdexcept>
#include <type_traits>

#include "torch.h"

namespace attention_grid::python {
namespace {

std::optional<DType> dtype_of(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  struct Entry {
    Code code;
    int bits;
    DType dtype;
  };
  static constexpr Entry kEntries[] = {
      {Code::Float, 32, DType::f32}, {Code::Bfloat, 16, DType::bf16},
      {Code::Float, 16, DType::f16}, {Code::Bool, 8, DType::boolean},
      {Code::Int, 64, DType::i64},   {Code::Int, 32, DType::i32},
      {Code::Float, 64, DType::f64},
  };
  for (const Entry& entry : kEntries) {
    if (static_cast<Code>(dtype.code) == entry.code && dtype.bits == entry.bits) return entry.dtype;
  }
  return std::nullopt;
}

std::string text(nb::handle object) { return nb::str(object).c_str(); }

std::string text(const Value& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return std::to_string(*integer);
  if (const auto* number = std::get_if<double>(&value)) return std::to_string(*number);
  return std::holds_alternative<std::monostate>(value) ? "None" : "several values";
}

}  // namespace

nb::handle Reader::next() {
  return remaining() > 0 ? PyTuple_GET_ITEM(items_.objects.ptr(), next_++) : Py_None;
}

std::string Reader::complaint(const char* name, const char* expected,
                              const std::string& got) const {
  return std::string(op_) + ": " + name + " must " + expected + ", got " + got;
}

template <class T>
T Reader::convert(nb::handle item, const char* name, const char* expected) const {
  T value{};
  if (nb::try_cast(item, value)) return value;
  throw nb::type_error(complaint(name, expected, text(nb::repr(item))).c_str());
}

template <class T>
T Reader::next_value(const char* name, const char* expected) {
  static const Value kNone;
  const Value& value = remaining() > 0 ? items_.values[next_++] : kNone;
  const auto convert = [&]<class Held>(const Held& held) -> T {
    constexpr bool kIsNumber =
        std::is_same_v<T, double> || std::is_same_v<T, std::optional<double>>;
    constexpr bool kIsOptional =
        std::is_same_v<T, View> || std::is_same_v<T, std::optional<double>>;
    if constexpr (std::is_same_v<Held, T> || (kIsNumber && std::is_arithmetic_v<Held>)) {
      return held;
    } else if constexpr (kIsOptional && std::is_same_v<Held, std::monostate>) {
      return {};
    } else {
      throw std::invalid_argument(complaint(name, expected, text(value)));
    }
  };
  return std::visit(convert, value);
}

View Reader::tensor(const char* name) {
  if (has_values()) return next_value<View>(name, "be an array");
  const nb::handle item = next();
  if (item.is_none()) return {};
  const dlpack::Tensor tensor = describe(item);
  const auto refuse = [&](const char* attribute, const char* expected) {
    return std::invalid_argument(complaint(name, expected, text(item.attr(attribute))));
  };

  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  if (!dtype) throw refuse("dtype", "be a float of 16, 32 or 64 bits, bool, int32 or int64");
  if (tensor.ndim > View::kMaxRank) throw refuse("shape", "have fewer axes");
  View view;
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.dtype = *dtype;
  view.rank = tensor.ndim;
  std::copy_n(tensor.shape, tensor.ndim, view.shape);
  std::copy_n(tensor.strides, tensor.ndim, view.strides);
  if (tensor.device.device_type == dlpack::kCuda) {
    view.device = {DeviceKind::cuda, tensor.device.device_id};
  } else if (tensor.device.device_type != dlpack::kCpu) {
    throw refuse("device", "be on the CPU or CUDA");
  }
  return view;
}

template <class T>
T Reader::read(const char* name, const char* expected) {
  return has_values() ? next_value<T>(name, expected) : convert<T>(next(), name, expected);
}

bool Reader::flag(const char* name) { return read<bool>(name, "be True or False"); }

double Reader::number(const char* name) { return read<double>(name, "be a number"); }

std::optional<double> Reader::optional_number(const char* name) {
  if (has_values()) return next_value<std::optional<double>>(name, "be a number or None");
  const nb::handle item = next();
  if (item.is_none()) return std::nullopt;
  return convert<double>(item, name, "be a number or None");
}

std::int64_t Reader::integer(const char* name) {
  return read<std::int64_t>(name, "be a 64-bit integer");
}

std::vector<std::int64_t> Reader::integers(const char* name) {
  if (has_values()) return next_value<std::vector<std::int64_t>>(name, "be integers");
  const nb::tuple items(next());
  Reader reader(op_, items);
  std::vector<std::int64_t> values(items.size());
  for (std::int64_t& value : values) value = reader.integer(name);
  return values;
}

}  // namespace attention_grid::python
