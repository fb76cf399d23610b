#include "eager.h"

#include <optional>
#include <string_view>
#include <utility>

#include "core/footprint.h"
#include "shapes.h"
#include "torch.h"

namespace attention_grid::python {
namespace {

using schema::Schema;
using Views = std::vector<View>;

/// A new tuple, whose items are still to be replaced.
nb::tuple nones(std::size_t count) {
  auto items = nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(count)));
  for (std::size_t i = 0; i < count; ++i) NB_TUPLE_SET_ITEM(items.ptr(), i, Py_NewRef(Py_None));
  return items;
}

nb::handle item(const nb::tuple& items, std::size_t index) {
  return NB_TUPLE_GET_ITEM(items.ptr(), static_cast<Py_ssize_t>(index));
}

void put(const nb::tuple& items, std::size_t index, nb::handle value) {
  PyTuple_SetItem(items.ptr(), static_cast<Py_ssize_t>(index), Py_NewRef(value.ptr()));
}

Views read_all(const nb::tuple& tensors, const char* name) {
  Views views;
  views.reserve(tensors.size());
  for (const nb::handle tensor : tensors) views.push_back(read_tensor(tensor, name));
  return views;
}

Views read_inputs(const Schema& schema, const nb::tuple& tensors) {
  Views views;
  views.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    views.push_back(read_tensor(tensor, schema.input(views.size()).name));
  }
  return views;
}

/// The views of the first `count` tensors, or nothing unless they are plain. A dtype or a rank that
/// no view has counts as not plain, unless there is a schema to refuse it in the name of.
std::optional<Views> read_if_plain(const nb::tuple& tensors, std::size_t count,
                                   const Schema* refusing = nullptr) {
  Views views;
  views.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const nb::handle tensor = item(tensors, i);
    if (!tensor.is_none() && !is_ordinary(tensor)) return {};
    try {
      views.push_back(read_tensor(tensor, refusing != nullptr ? refusing->input(i).name : ""));
    } catch (const nb::python_error&) {  // Such as for a sparse tensor.
      return {};
    } catch (const BadDevice&) {
      return {};
    } catch (const BadArgument&) {
      if (refusing != nullptr) throw;
      return {};
    }
    if (views[i] && views[i].data == nullptr && has_elements(views[i])) return {};
  }
  return views;
}

class TorchCall : public schema::Arguments {
 public:
  TorchCall(const Schema& schema, const nb::tuple& tensors, Views views,
            const nb::tuple& option_items)
      : schema_(schema), tensors_(tensors) {
    inputs = std::move(views);
    options = read_options(schema, option_items);
  }

  void launch(const schema::Op::Function& function) override {
    const std::int64_t insertions = shared_plans().insertions();
    python::launch(inputs.empty() ? Device{} : inputs[0].device, function);
    if (shared_plans().insertions() != insertions) tie_plans_to(tensors_);
  }

  /// The backward pass: a tuple of `skipped` Nones, and then a gradient for each input that
  /// `is_selected` and None for each other.
  template <class IsSelected>
  nb::tuple differentiate(const nb::tuple& result_items, Views upstream_views, std::size_t skipped,
                          const IsSelected& is_selected) {
    if (!schema_.has_backward) throw NoGradient();
    is_backward = true;
    results = read_all(result_items, "each result");
    upstream = std::move(upstream_views);
    nb::tuple made = nones(skipped + inputs.size());
    gradients.resize(inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!is_selected(i)) continue;
      View gradient = inputs[i];
      if (schema_.has(i, schema::kWidened)) gradient.dtype = accumulator_dtype(inputs[0].dtype);
      gradients[i] = allocate(gradient, static_cast<int>(i), made, skipped + i);
    }
    run(schema_);
    return made;
  }

 protected:
  /// Puts a new tensor with the dtype and shape of `view` in `items`, and returns its view. `like`
  /// is as in Shape.
  View allocate(View view, int like, const nb::tuple& items, std::size_t index) const {
    schema::lay_out(view, like < 0 ? View{} : inputs[like]);
    view.device = inputs[0].device;
    put(items, index, new_tensor(view, item(tensors_, 0)));
    return view;
  }

  const Schema& schema_;
  const nb::tuple& tensors_;
};

class Forward final : public TorchCall {
 public:
  using TorchCall::TorchCall;

  View result(std::size_t index, const schema::Shape& shape) override {
    const unsigned traits = schema_.results[index].traits;
    const bool is_saved = records_ && (traits & schema::kUnsaved) == 0;
    if (index >= count_ && (traits & schema::kOptional) != 0 && !is_saved) return {};
    try {
      return allocate(shape.view(), shape.like, made_, index);
    } catch (const nb::python_error&) {
      check_shapes(schema_, *this);  // A result may be too large because an argument is wrong.
      throw;
    }
  }

  /// Whether an input has yet to be widened, or a dropout to be given a seed.
  bool needs_preparing() const {
    for (std::size_t i = 1; i < inputs.size(); ++i) {
      if (!inputs[i] || !schema_.has(i, schema::kWidened)) continue;
      if (schema_.has(i, schema::kOrAlike) && inputs[i].dtype == inputs[0].dtype) continue;
      if (inputs[i].dtype != accumulator_dtype(inputs[0].dtype)) return true;
    }
    for (std::size_t i = 0; i < options.size(); ++i) {
      const double* number = std::get_if<double>(&options[i]);
      if (number != nullptr && *number != 0 && is_named(i, "dropout")) return true;
    }
    return false;
  }

  nb::tuple compute(std::size_t count, bool records) {
    count_ = count;
    records_ = records;
    if (!records) choose_precision();
    run(schema_);
    const int condition = schema_.writes_if;
    if (condition >= 0 && condition < std::ssize(inputs) && inputs[condition]) note_writes();
    return made_;
  }

 private:
  bool is_named(std::size_t option, std::string_view name) const {
    return schema_.options[option].name == name;
  }

  // The setting is read for each call, so that a compiled graph follows it too.
  void choose_precision() {
    for (std::size_t i = 0; i < options.size(); ++i) {
      const bool is_open = options[i].index() == 0 && is_named(i, "precision");
      if (is_open && inputs[0].dtype == DType::f32 && allows_tf32()) options[i] = std::int64_t{1};
    }
  }

  void note_writes() const {
    nb::list written;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (schema_.has(i, schema::kWritten)) written.append(item(tensors_, i));
    }
    increment_versions(written);
  }

  std::size_t count_ = 0;
  bool records_ = false;
  nb::tuple made_ = nones(schema_.results.size());
};

Views read_upstream(const nb::tuple& upstream) {
  return read_all(upstream, "the gradient of each result");
}

}  // namespace

bool are_plain(const nb::tuple& tensors) {
  return read_if_plain(tensors, tensors.size()).has_value();
}

nb::tuple forward(const Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                  std::size_t count, bool records) {
  return Forward(schema, tensors, read_inputs(schema, tensors), options).compute(count, records);
}

nb::object try_forward(const Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                       std::size_t count, nb::handle record, bool is_prepared) {
  const auto is_left_out = [&](std::size_t i) {
    return item(tensors, i).is_none() && schema.has(i, schema::kOptional);
  };
  std::size_t given = tensors.size();
  while (given > 0 && is_left_out(given - 1)) --given;
  std::optional<Views> inputs = read_if_plain(tensors, given, is_prepared ? &schema : nullptr);
  if (!inputs) return nb::none();

  const bool has_node = (schema.results[0].traits & schema::kDifferentiable) != 0;
  const bool minds_gradients = (has_node || schema.writes_if >= 0) && is_grad_enabled();
  bool records = false;
  for (std::size_t i = 0; i < given; ++i) {
    if (!(*inputs)[i]) {
      if (!is_left_out(i)) return nb::none();
    } else if (minds_gradients && requires_grad(item(tensors, i))) {
      if (!schema.has(i, schema::kDifferentiable)) return nb::none();
      records = true;
    }
  }
  Forward call(schema, tensors, *std::move(inputs), options);
  if (!is_prepared && call.needs_preparing()) return nb::none();
  nb::tuple results = call.compute(count, records);
  if (!records) return results;

  const nb::tuple arguments = nones(1 + given);
  put(arguments, 0, nb::make_tuple(results, options, count));
  for (std::size_t i = 0; i < given; ++i) put(arguments, 1 + i, item(tensors, i));
  return checked(PyObject_CallObject(record.ptr(), arguments.ptr()));
}

nb::tuple backward(const Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                   const nb::tuple& results, const nb::tuple& upstream, const nb::list& selected) {
  TorchCall call(schema, tensors, read_inputs(schema, tensors), options);
  return call.differentiate(results, read_upstream(upstream), 0, [&](std::size_t i) {
    return PySequence_Contains(selected.ptr(), nb::int_(i).ptr()) == 1;
  });
}

nb::object try_backward(const Schema& schema, const nb::tuple& saved, const nb::tuple& options,
                        const nb::tuple& upstream, const nb::tuple& needed) {
  if (is_grad_enabled() || item(upstream, 0).is_none()) return nb::none();
  const auto slice = [&](Py_ssize_t begin, Py_ssize_t end) {
    return nb::borrow<nb::tuple>(checked(PyTuple_GetSlice(saved.ptr(), begin, end)));
  };
  const nb::tuple tensors = slice(std::ssize(schema.results), PY_SSIZE_T_MAX);
  // The results are plain if the inputs are.
  std::optional<Views> inputs = read_if_plain(tensors, tensors.size());
  std::optional<Views> upstream_views = read_if_plain(upstream, upstream.size());
  if (!inputs || !upstream_views) return nb::none();
  TorchCall call(schema, tensors, *std::move(inputs), options);
  const nb::tuple results = slice(0, std::ssize(schema.results));
  return call.differentiate(results, *std::move(upstream_views), 1, [&](std::size_t i) {
    return schema.has(i, schema::kDifferentiable) &&
           (!schema.has(i, schema::kOptional) || item(needed, 1 + i).is(Py_True));
  });
}

void run_into(const Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
              const nb::tuple& results, const nb::tuple& upstream, const nb::tuple& gradients,
              const nb::args& directions) {
  TorchCall call(schema, tensors, read_inputs(schema, tensors), options);
  call.is_backward = !gradients.empty();
  call.results = read_all(results, "each result");
  call.upstream = read_upstream(upstream);
  call.gradients = read_all(gradients, "each gradient");
  for (const nb::handle direction : directions) {
    call.directions.push_back(read_all(nb::cast<nb::tuple>(direction), "each tangent"));
  }
  call.run(schema);
}

}  // namespace attention_grid::python
