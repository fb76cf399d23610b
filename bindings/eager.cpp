#include "eager.h"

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

nb::tuple nones(std::size_t count) {
  auto items = nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(count)));
  for (std::size_t i = 0; i < count; ++i) PyTuple_SET_ITEM(items.ptr(), i, Py_NewRef(Py_None));
  return items;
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

  /// Puts a new tensor with the dtype and shape of `view` in `items`, and returns its view.
  View allocate(View view, const View& like, const nb::tuple& items, std::size_t index) const {
    schema::lay_out(view, like);
    nb::object tensor = new_tensor(tensors_[0], view);
    view = read_tensor(tensor, "a result");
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
      return allocate(shape.view(), shape.like < 0 ? View{} : inputs[shape.like], made, index);
    } catch (const nb::python_error&) {
      check_shapes(schema_, *this);  // A result may be too large because an argument is wrong.
      throw;
    }
  }

  std::size_t count = 0;
  bool records = false;
  nb::tuple made = nones(schema_.results.size());
};

}  // namespace

nb::tuple forward(const Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                  std::size_t count, bool records) {
  Forward call(schema, tensors, options);
  call.count = count;
  call.records = records;
  call.run(schema);
  return call.made;
}

nb::tuple backward(const Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
                   const nb::tuple& results, const nb::tuple& upstream, const nb::list& selected) {
  TorchCall call(schema, tensors, options);
  call.begin_backward(results, upstream);
  nb::tuple made = nones(tensors.size());
  call.gradients.resize(tensors.size());
  for (const nb::handle item : selected) {
    const auto index = nb::cast<std::size_t>(item);
    const View& input = call.inputs.at(index);
    View gradient = input;
    if ((schema.input(index).traits & schema::kWidened) != 0) {
      gradient.dtype = accumulator_dtype(call.inputs[0].dtype);
    }
    call.gradients[index] = call.allocate(gradient, input, made, index);
  }
  call.run(schema);
  return made;
}

void run_into(const Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
              const nb::tuple& results, const nb::tuple& upstream, const nb::tuple& gradients) {
  TorchCall call(schema, tensors, options);
  if (gradients.size() == 0) {
    call.results = read_all(results, "each result");
  } else {
    call.begin_backward(results, upstream);
    call.gradients = read_all(gradients, "each gradient");
  }
  call.run(schema);
}

}  // namespace attention_grid::python
