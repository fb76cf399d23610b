#include "reader.h"

#include <algorithm>
#include <stdexcept>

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

}  // namespace

nb::handle Reader::next() {
  return remaining() > 0 ? PyTuple_GET_ITEM(items_.ptr(), next_++) : Py_None;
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

View Reader::tensor(const char* name) {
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

bool Reader::flag(const char* name) { return convert<bool>(next(), name, "be True or False"); }

double Reader::number(const char* name) { return convert<double>(next(), name, "be a number"); }

std::optional<double> Reader::optional_number(const char* name) {
  const nb::handle item = next();
  if (item.is_none()) return std::nullopt;
  return convert<double>(item, name, "be a number or None");
}

std::int64_t Reader::integer(const char* name) {
  return convert<std::int64_t>(next(), name, "be a 64-bit integer");
}

std::vector<std::int64_t> Reader::integers(const char* name) {
  const nb::tuple items(next());
  Reader reader(op_, items);
  std::vector<std::int64_t> values(items.size());
  for (std::int64_t& value : values) value = reader.integer(name);
  return values;
}

}  // namespace attention_grid::python
