#include "keywords.h"

#include <string_view>

namespace attention_grid::python {
namespace {

using Option = schema::Schema::Option;

void put(const nb::tuple& items, std::size_t index, nb::handle item) {
  PyTuple_SetItem(items.ptr(), static_cast<Py_ssize_t>(index), Py_NewRef(item.ptr()));
}

bool is_zero(nb::handle item) {
  return (PyFloat_CheckExact(item.ptr()) || PyLong_CheckExact(item.ptr())) &&
         PyObject_Not(item.ptr()) == 1;
}

}  // namespace

nb::tuple nones(std::size_t count) {
  auto items = nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(count)));
  for (std::size_t i = 0; i < count; ++i) NB_TUPLE_SET_ITEM(items.ptr(), i, Py_NewRef(Py_None));
  return items;
}

std::optional<Bound> bind(const schema::Schema& schema, const nb::dict& defaults,
                          const nb::dict& arguments) {
  static const nb::handle kCodes = PyUnicode_InternFromString("codes");
  static const nb::handle kTensors = PyUnicode_InternFromString("tensors");
  std::vector<nb::handle> values;
  values.reserve(defaults.size());
  std::size_t known = 0;
  Py_ssize_t position = 0;
  for (PyObject *name, *fallback; PyDict_Next(defaults.ptr(), &position, &name, &fallback) != 0;) {
    PyObject* given = known < arguments.size() ? PyDict_GetItem(arguments.ptr(), name) : nullptr;
    known += given != nullptr;
    values.emplace_back(given != nullptr ? given : fallback);
  }
  if (known != arguments.size()) return {};

  std::size_t count = schema.inputs.size();
  nb::object more = nb::borrow(values.at(count));
  nb::tuple options = nones(schema.options.size());
  for (std::size_t i = 0; i < schema.options.size(); ++i) {
    nb::object item = nb::borrow(values.at(count + 1 + i));
    if (schema.options[i].type == Option::Type::pattern) {
      if (!item.is_none()) more = nb::getattr(item, kTensors, nb::none());
      item = item.is_none() ? nb::tuple() : nb::getattr(item, kCodes, nb::none());
      if (item.is_none()) return {};
    } else if (std::string_view(schema.options[i].name) == "dropout" && !is_zero(item)) {
      return {};
    }
    put(options, i, item);
  }
  if (!PyTuple_Check(more.ptr())) return {};

  const auto further = nb::borrow<nb::tuple>(more);
  const auto is_left_out = [&](std::size_t i) {
    return values[i].is_none() && (schema.inputs[i].traits & schema::kOptional) != 0;
  };
  while (further.empty() && count > 0 && is_left_out(count - 1)) --count;
  nb::tuple tensors = nones(count + further.size());
  for (std::size_t i = 0; i < count; ++i) put(tensors, i, values[i]);
  for (const nb::handle tensor : further) put(tensors, count++, tensor);
  return Bound{std::move(tensors), std::move(options)};
}

}  // namespace attention_grid::python
