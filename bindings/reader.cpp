#include "reader.h"

#include <algorithm>
#include <span>

#include "core/check.h"
#include "torch.h"

namespace attention_grid::python {
namespace {

using Code = nb::dlpack::dtype_code;
using Option = schema::Schema::Option;

struct Element {
  const char* name;
  Code code;
  int bits;
};

// In the order of DType.
constexpr Element kElements[] = {
    {"float32", Code::Float, 32}, {"float64", Code::Float, 64}, {"bfloat16", Code::Bfloat, 16},
    {"float16", Code::Float, 16}, {"bool", Code::Bool, 8},      {"int32", Code::Int, 32},
    {"int64", Code::Int, 64},     {"int8", Code::Int, 8},
};

[[noreturn]] void refuse(const char* name, const char* expectation, nb::handle got) {
  throw BadArgument("", name, expectation, nb::str(got).c_str());
}

/// A view with a dtype and a rank. `shown(attribute)` is what an error says of the tensor.
template <class Matches, class Shown>
View begin_view(const char* name, const Matches& matches, std::size_t rank, const Shown& shown) {
  const Element* element = std::ranges::find_if(kElements, matches);
  if (element == std::end(kElements)) {
    refuse(name, "be a float of 16, 32 or 64 bits, bool, int8, int32 or int64", shown("dtype"));
  }
  if (rank > View::kMaxRank) refuse(name, "have fewer axes", shown("shape"));
  return {nullptr, static_cast<DType>(element - kElements), {}, static_cast<int>(rank)};
}

template <class T>
T convert(nb::handle item, const char* name, const char* expectation) {
  T value{};
  if (nb::try_cast(item, value)) return value;
  throw BadType("", name, expectation, nb::repr(item).c_str());
}

schema::Value read_option(const Option& option, nb::handle item) {
  const bool is_optional = option.fallback.index() == 0;
  if (is_optional && item.is_none()) return {};
  switch (option.type) {
    case Option::Type::flag:
      return convert<bool>(item, option.name, "be True or False");
    case Option::Type::number:
      return convert<double>(item, option.name,
                             is_optional ? "be a number or None" : "be a number");
    case Option::Type::pattern: {
      std::vector<std::int64_t> codes;
      codes.reserve(nb::len(item));
      for (const nb::handle code : item) {
        codes.push_back(
            convert<std::int64_t>(code, "an argument of the pattern", "be a 64-bit integer"));
      }
      return codes;
    }
    default:
      return convert<std::int64_t>(item, option.name, "be a 64-bit integer");
  }
}

}  // namespace

View read_tensor(nb::handle tensor, const char* name) {
  if (tensor.is_none()) return {};
  const Description description(tensor);
  if (!description) throw nb::python_error();
  const dlpack::Tensor& found = description.tensor();
  const auto matches = [&](const Element& element) {
    return static_cast<Code>(found.dtype.code) == element.code && found.dtype.bits == element.bits;
  };
  View view = begin_view(name, matches, found.ndim, [&](const char* x) { return tensor.attr(x); });
  view.data = static_cast<char*>(found.data) + found.byte_offset;
  std::copy_n(found.shape, found.ndim, view.shape);
  std::copy_n(found.strides, found.ndim, view.strides);
  if (found.device.device_type == dlpack::kCuda) {
    view.device = {DeviceKind::cuda, found.device.device_id};
  } else if (found.device.device_type != dlpack::kCpu) {
    throw BadDevice("", name, "be on the CPU or CUDA", nb::str(tensor.attr("device")).c_str());
  }
  return view;
}

View read_shape(nb::handle description, const char* name) {
  if (description.is_none()) return {};
  const auto dtype = nb::cast<nb::str>(description[0]);
  const nb::list shape(nb::cast<nb::tuple>(description[1]));
  const auto matches = [&](const Element& element) {
    return std::string_view(dtype.c_str()) == element.name;
  };
  const auto shown = [&](std::string_view x) {
    return x == "dtype" ? nb::handle(dtype) : nb::handle(shape);
  };
  View view = begin_view(name, matches, shape.size(), shown);
  for (int axis = 0; axis < view.rank; ++axis) view.shape[axis] = nb::cast<int64_t>(shape[axis]);
  return without_memory(view);
}

View without_memory(View view) {
  // Never read. A null address would mean that the tensor is left out.
  static std::max_align_t nothing;
  view.data = &nothing;
  view.device = kShapesOnly;
  schema::lay_out(view);
  return view;
}

std::vector<schema::Value> read_options(const schema::Schema& schema, const nb::tuple& options) {
  std::vector<schema::Value> values;
  values.reserve(schema.options.size());
  for (const Option& option : schema.options) {
    const std::size_t index = values.size();
    values.push_back(index < options.size() ? read_option(option, options[index])
                                            : option.fallback);
  }
  return values;
}

const char* name_of(DType dtype) { return kElements[static_cast<int>(dtype)].name; }

}  // namespace attention_grid::python
