#include "shapes.h"

#include <utility>

namespace attention_grid::python {
namespace {

using schema::Size;

class PythonSymbol final : public schema::Symbol {
 public:
  explicit PythonSymbol(nb::object size) : size_(std::move(size)) {}

  static nb::object of(const Size& size) {
    if (!size.symbol) return nb::int_(size.value);
    return static_cast<const PythonSymbol&>(*size.symbol).size_;
  }

  std::shared_ptr<const Symbol> combine(const Size& a, char sign, const Size& b) const override {
    const nb::object x = of(a);
    const nb::object y = of(b);
    return std::make_shared<PythonSymbol>(sign == '+'   ? x + y
                                          : sign == '-' ? x - y
                                          : sign == '*' ? x * y
                                                        : x.floor_div(y));
  }

 private:
  nb::object size_;
};

/// Runs the op as far as its checks.
struct Checks : schema::Arguments {
  View result(std::size_t /*index*/, const schema::Shape& shape) override {
    return without_memory(shape.view());
  }

  void launch(const schema::Op::Function& function) override { function({}); }
};

struct Inference final : Checks {
  View result(std::size_t index, const schema::Shape& shape) override {
    nb::list sizes;
    for (int axis = 0; axis < shape.rank; ++axis) sizes.append(PythonSymbol::of(shape.sizes[axis]));
    found.append(nb::make_tuple(name_of(shape.dtype), nb::tuple(sizes), shape.like));
    return Checks::result(index, shape);
  }

  Size with_symbol(Size size, std::size_t input, int axis) const override {
    return {size.value, std::make_shared<PythonSymbol>(shapes[input][axis])};
  }

  Size with_symbol(Size size, std::size_t option) const override {
    return {size.value, std::make_shared<PythonSymbol>(symbolic_options[option])};
  }

  void launch(const schema::Op::Function& function) override {
    if (checks) function({});
  }

  nb::handle shapes;
  nb::handle symbolic_options;
  bool checks = false;
  nb::list found;
};

}  // namespace

nb::list infer(const schema::Schema& schema, const nb::tuple& tensors, const nb::tuple& options,
               const nb::tuple& shapes, const nb::tuple& symbolic_options, bool checks) {
  Inference call;
  for (const nb::handle tensor : tensors) {
    call.inputs.push_back(read_shape(tensor, schema.input(call.inputs.size()).name));
  }
  call.options = read_options(schema, options);
  call.shapes = shapes;
  call.symbolic_options = symbolic_options;
  call.checks = checks;
  call.run(schema);
  return call.found;
}

void check_shapes(const schema::Schema& schema, const schema::Arguments& arguments) {
  Checks call;
  for (const View& view : arguments.inputs) call.inputs.push_back(without_memory(view));
  call.options = arguments.options;
  call.run(schema);
}

}  // namespace attention_grid::python
