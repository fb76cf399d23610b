// The class through which Python reaches any op that has a schema.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cctype>

#include "eager.h"
#include "module.h"
#include "shapes.h"

namespace attention_grid::python {
namespace {

using schema::Schema;
using Names = std::map<std::string, std::string>;

/// An op, under the names that the function which calls it has for itself and for the arguments.
struct NamedOp {
  NamedOp(const std::string& op, std::string caller, Names names)
      : schema(schema::schemas().at(op)), caller(std::move(caller)), names(std::move(names)) {}

  std::string in_own_words(const std::string& phrase) const {
    std::string text;
    std::string word;
    for (const char letter : phrase + ' ') {
      if (std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_') {
        word += letter;
        continue;
      }
      const auto found = names.find(word);
      text += (found == names.end() ? word : found->second) + letter;
      word.clear();
    }
    text.pop_back();
    return text;
  }

  BadArgument in_own_words(const BadArgument& error) const {
    return {caller, in_own_words(error.name), in_own_words(error.expectation), error.actual};
  }

  const Schema& schema;
  std::string caller;
  Names names;
};

template <class Result, class... Items>
auto as_method(Result (*function)(const Schema&, Items...)) {
  return [function](const NamedOp& op, Items... items) {
    try {
      return function(op.schema, items...);
    } catch (const BadType& error) {
      throw nb::type_error(op.in_own_words(error).what());
    } catch (const BadArgument& error) {
      throw op.in_own_words(error);
    } catch (const NoGradient&) {
      PyErr_Format(PyExc_NotImplementedError, "%s: has no gradient", op.caller.c_str());
      throw nb::python_error();
    }
  };
}

// The fields of AttentionGrid.schema.Schema.
nb::tuple signature(const Schema& schema) {
  const auto fields = [](const Schema::Tensor& tensor) {
    return nb::make_tuple(tensor.name, tensor.traits, tensor.batch_rank);
  };
  constexpr const char* kTypes[] = {"bool", "int", "SymInt", "float", "SymInt[]"};
  nb::list inputs, options, results;
  for (const Schema::Tensor& input : schema.inputs) inputs.append(fields(input));
  for (const auto& [name, type, fallback] : schema.options) {
    options.append(nb::make_tuple(name, kTypes[static_cast<int>(type)], fallback));
  }
  for (const Schema::Tensor& result : schema.results) results.append(fields(result));
  return nb::make_tuple(inputs, options, results, fields(schema.more), schema.has_backward,
                        schema.has_tangent, schema.is_linear);
}

std::vector<int> memory_order(const std::vector<std::int64_t>& shape,
                              const std::vector<std::int64_t>& strides) {
  if (shape.size() > View::kMaxRank || shape.size() != strides.size()) {
    throw std::invalid_argument("memory_order: expected a stride for each of at most 5 axes");
  }
  View like;
  like.rank = static_cast<int>(shape.size());
  std::ranges::copy(shape, like.shape);
  std::ranges::copy(strides, like.strides);
  const auto order = schema::memory_order(like);
  return {order.begin(), order.begin() + like.rank};
}

}  // namespace

void bind_ops(nb::module_& module) {
  nb::list names;
  for (const auto& [name, schema] : schema::schemas()) names.append(name);
  module.attr("OP_NAMES") = nb::tuple(names);
  module.attr("PATTERN_KINDS") = nb::tuple(nb::cast(schema::pattern_kinds()));
  module.def("are_plain", &are_plain);
  module.def("memory_order", &memory_order);
  nb::set_leak_warnings(false);  // PyTorch's dispatcher holds the ops until the process ends.
  nb::class_<NamedOp>(module, "Op")
      .def(nb::init<const std::string&, std::string, Names>())
      .def("signature", as_method(signature))
      .def("infer", as_method(infer))
      .def("forward", as_method(forward))
      .def("try_forward", as_method(try_forward))
      .def("backward", as_method(backward))
      .def("try_backward", as_method(try_backward))
      .def("run_into", as_method(run_into));
}

}  // namespace attention_grid::python
