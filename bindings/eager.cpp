#include "eager.h"

#include <functional>
#include <numeric>
#include <string_view>

#include "keywords.h"
#include "shapes.h"
#include "torch.h"

namespace attention_grid::python {
namespace {

using schema::Schema;

std::vector<View> read_all(const nb::tuple& tensors, const char* name) {
  std::vector<View> views;
  views.reserve(tensors.size());
  for (const nb::handle tensor : tensors) views.push_back(read_tensor(tensor, name));
  return views;
}

class TorchCall : public schema::Arguments {
 public:
  TorchCall(const Schema& schema, const nb::tuple& tensors, const nb::tuple& option_items)
      : schema_(schema), tensors_(tensors) {
    inputs.reserve(tensors.size());
    for (const nb::handle tensor : tensors) {
      inputs.push_back(read_tensor(tensor, schema.input(inputs.size()).name));
    }
    options = read_options(schema, option_items);
  }

  void launch(const schema::Op::Function& function) override {
    const std::int64_t insertions = shared_plans().insertions();
    python::launch(inputs.empty() ? Device{} : inputs[0].device, function);
    if (shared_plans().insertions() != insertions) tie_plans_to(nb::borrow<nb::tuple>(tensors_));
  }

  void begin_backward(const nb::tuple& result_items, const nb::tuple& upstream_items) {
    if (!schema_.has_backward) throw NoGradient();
    is_backward = true;
    results = read_all(result_items, "each result");
    upstream = read_all(upstream_items, "the gradient of each result");
  }

  /// Puts a new tensor with the dtype and shape of `view` in `items`, and returns its view. `like`
  /// is as in Shape.
  View allocate(View view, int like, const nb::tuple& items, std::size_t index) const {
    schema::lay_out(view, like < 0 ? View{} : inputs[like]);
    const std::size_t model = like < 0 ? 0 : like;
    nb::object tensor = new_tensor(view, NB_TUPLE_GET_ITEM(tensors_.ptr(), model), inputs[model]);
    PyTuple_SetItem(items.ptr(), static_cast<Py_ssize_t>(index), tensor.release().ptr());
    return view;
  }

 protected:
  const Schema& schema_;
  nb::handle tensors_;
};

class Forward final : public TorchCall {
 public:
  using TorchCall::TorchCall;

  View result(std::size_t index, const schema::Shape& shape) override {
    const unsigned traits = schema_.results[index].traits;
    const bool is_saved = records && (traits & schema::kUnsaved) == 0;
    if (index >= count && (traits & schema::kOptional) != 0 && !is_saved) return {};
    try {
      return allocate(shape.view(), shape.like, made, index);
    } catch (const nb::python_error&) {
      check_shapes(schema_, *this);  // A result may be too large because an argument is wrong.
      throw;
    }
  }

  nb::tuple compute() {
    run(schema_);
    const auto is_given = [&](std::size_t i) { return i < inputs.size() && inputs[i]; };
    if (schema_.writes_if < 0 || !is_given(schema_.writes_if)) return made;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if ((schema_.input(i).traits & schema::kWritten) != 0) note_write(tensors_[i]);
    }
    return made;
  }

  std::size_t count = 0;
  bool records = false;
  nb::tuple made = nones(schema_.results.size());
};

// Asking PyTorch would take a tenth of a small call, and no kernel rounds fewer than 64 queries of
// 32 channels.
void choose_precision(const Schema& schema, schema::Arguments& call, nb::handle allows_tf32) {
  constexpr double kFewestElements = 64 * 32;
  const View& first = call.inputs[0];
  const double elements =
      std::accumulate(first.shape, first.shape + first.rank, 1.0, std::multiplies());
  for (std::size_t i = 0; elements >= kFewestElements && i < schema.options.size(); ++i) {
    if (std::string_view(schema.options[i].name) != "precision") continue;
    if (call.options[i].index() == 0 && allows_tf32().is(Py_True))
      call.options[i] = std::int64_t{1};
  }
}

/// Whether the inputs have memory, and none has to be widened.
bool can_take(const Schema& schema, const std::vector<View>& inputs) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]) continue;
    if (inputs[i].data == nullptr) return false;
    const unsigned traits = schema.input(i).traits;
    const bool may_stay = (traits & schema::kWidened) == 0 ||
                          ((traits & schema::kOrAlike) != 0 && inputs[i].dtype == inputs[0].dtype);
    if (!may_stay && inputs[i].dtype != accumulator_dtype(inputs[0].dtype)) return false;
  }
  return true;
}

}  // namespace

nb::tuple forward(const Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                  std::size_t count, bool records) {
  Forward call(schema, tensors, options);
  call.count = count;
  call.records = records;
  return call.compute();
}

nb::object try_call(const Schema& schema, const nb::dict& defaults, const nb::dict& arguments,
                    std::size_t count, nb::handle record, nb::handle allows_tf32) {
  const std::optional<Bound> bound = bind(schema, defaults, arguments);
  if (!bound) return nb::none();
  bool learns = false;
  for (std::size_t i = 0; i < bound->tensors.size(); ++i) {
    const nb::handle tensor = NB_TUPLE_GET_ITEM(bound->tensors.ptr(), i);
    const unsigned traits = schema.input(i).traits;
    if (tensor.is_none() && (traits & schema::kOptional) != 0) continue;
    if (!is_ordinary(tensor)) return nb::none();
    if (!requires_grad(tensor) || !is_grad_enabled()) continue;
    if ((traits & schema::kDifferentiable) == 0) return nb::none();
    learns = true;
  }
  std::optional<Forward> call;
  try {
    call.emplace(schema, bound->tensors, bound->options);
  } catch (const std::exception&) {  // Such as a sparse tensor, or one on the meta device.
    return nb::none();
  }
  if (!can_take(schema, call->inputs)) return nb::none();
  if (!learns) choose_precision(schema, *call, allows_tf32);
  call->count = count;
  call->records = learns;
  const nb::tuple results = call->compute();
  return learns ? record(results, bound->tensors, bound->options, count) : nb::object(results);
}

nb::tuple backward(const Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                   const nb::tuple& results, const nb::tuple& upstream, const nb::list& selected) {
  TorchCall call(schema, tensors, options);
  call.begin_backward(results, upstream);
  nb::tuple made = nones(tensors.size());
  call.gradients.resize(tensors.size());
  for (const nb::handle item : selected) {
    const auto index = nb::cast<std::size_t>(item);
    View gradient = call.inputs.at(index);
    if ((schema.input(index).traits & schema::kWidened) != 0) {
      gradient.dtype = accumulator_dtype(call.inputs[0].dtype);
    }
    call.gradients[index] = call.allocate(gradient, static_cast<int>(index), made, index);
  }
  call.run(schema);
  return made;
}

void run_into(const Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
              const nb::tuple& results, const nb::tuple& upstream, const nb::tuple& gradients) {
  TorchCall call(schema, tensors, options);
  if (gradients.empty()) {
    call.results = read_all(results, "each result");
  } else {
    call.begin_backward(results, upstream);
    call.gradients = read_all(gradients, "each gradient");
  }
  call.run(schema);
}

void tangent_into(const Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                  const nb::tuple& results, const nb::tuple& upstream, const nb::tuple& gradients,
                  const nb::tuple& directions) {
  TorchCall call(schema, tensors, options);
  call.begin_backward(results, upstream);
  call.is_backward = !gradients.empty();
  call.gradients = read_all(gradients, "each gradient");
  for (const nb::handle direction : directions) {
    call.directions.push_back(read_all(nb::cast<nb::tuple>(direction), "each tangent"));
  }
  call.run(schema);
}

}  // namespace attention_grid::python
