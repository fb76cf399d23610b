// An op's arguments, results and functions, as the frameworks see them. docs/new_op.md has an
// example.
//
// One function describes an op. It runs once with no arguments, which yields the Schema, and then
// for every call, where it moves the framework's arguments into the structs of the C++ API.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "attention_grid/context.h"
#include "attention_grid/pattern.h"
#include "ops/schemas/shape.h"

namespace attention_grid::schema {

/// An option. The first alternative stands for None.
using Value = std::variant<std::monostate, bool, std::int64_t, double, std::vector<std::int64_t>>;

/// Of an input or a result.
enum Trait : unsigned {
  kOptional = 1U << 0,  ///< It may be left out. So may the gradient of such an input.
  kWidened = 1U << 1,   ///< The framework converts it to the first input's accumulator dtype.
  kOrAlike = 1U << 2,   ///< With kWidened: unless it has the dtype of the first input.
  /// The backward function does not read its values. Of the inputs only the first may have this,
  /// and only if the first result has its shape and dtype.
  kUnsaved = 1U << 3,
  kDifferentiable = 1U << 4,  ///< Follows from the function that declares it, as does the next.
  kWritten = 1U << 5,
};

class Op;

struct Schema {
  struct Tensor {
    const char* name;
    unsigned traits;
    int batch_rank = 0;  ///< The rank at which its first axis is the batch; 0 if it has none.
  };

  struct Option {
    enum class Type : std::uint8_t { flag, integer, size, number, pattern };

    const char* name;
    Type type;
    Value fallback;  ///< If that is None, the option may be None.
  };

  void (*describe)(Op& op);
  std::vector<Tensor> inputs{};
  Tensor more = {"each tensor of the pattern", 0};  ///< Any number of further inputs.
  std::vector<Option> options{};
  std::vector<Tensor> results{};
  int writes_if = -1;  ///< The input without which nothing is written in place.
  bool has_backward = false;
  bool has_tangent = false;
  bool is_linear = false;  ///< In its differentiable inputs, so its second derivatives are 0.

  const Tensor& input(std::size_t index) const {
    return index < inputs.size() ? inputs[index] : more;
  }

  bool has(std::size_t index, Trait trait) const { return (input(index).traits & trait) != 0; }
};

/// A constant of this type adds an op to schemas().
struct Definition {
  Definition(const char* name, void (*describe)(Op& op));
};

/// It changes only while the module is loaded.
const std::map<std::string, Schema, std::less<>>& schemas();

/// In the order of a node's code.
std::vector<std::string> pattern_kinds();

/// One call, as a framework hands it over. Items past the end of a list are left out.
class Arguments {
 public:
  virtual ~Arguments() = default;

  /// By default it is the one in `results`.
  virtual View result(std::size_t index, const Shape& shape);
  virtual Size with_symbol(Size size, std::size_t /*input*/, int /*axis*/) const { return size; }
  virtual Size with_symbol(Size size, std::size_t /*option*/) const { return size; }
  virtual void launch(const std::function<void(const Context&)>& /*function*/) {}

  void run(const Schema& schema);

  std::vector<View> inputs;
  std::vector<Value> options;
  std::vector<View> results;
  bool is_backward = false;
  std::vector<View> upstream;   ///< One for each differentiable result.
  std::vector<View> gradients;  ///< One for each input.

  /// One or two, each with a tangent for each input, for the tangent of the pass. That of the
  /// forward pass is written to `upstream`.
  std::vector<std::vector<View>> directions;
};

/// An input, for the shapes of results.
class Input {
 public:
  Input(const Arguments& arguments, std::size_t index) : arguments_(arguments), index_(index) {}

  /// A negative axis counts from the end.
  Size operator[](int axis) const;
  DType dtype() const;
  DType accumulator() const { return accumulator_dtype(dtype()); }

  /// Its dtype, its sizes and its order in memory, or the same with another last size.
  Shape like() const;
  Shape like(const Size& width) const;

 private:
  friend class Op;

  const Arguments& arguments_;
  std::size_t index_;
};

/// Each function declares one thing, and sets the variables that it is given. Inputs come first,
/// the required before the optional, and differentiable results come before the others.
class Op {
 public:
  using Function = std::function<void(const Context&)>;

  Op(Arguments& arguments, Schema* declared) : arguments_(arguments), declared_(declared) {}

  Input input(const char* name, View& view, int batch_rank, unsigned traits = 0);
  Input input(const char* name, View& view, View& gradient, int batch_rank, unsigned traits = 0);

  /// Says that the op writes to these inputs whenever it is given `condition`.
  void writes(std::initializer_list<Input> written, const Input& condition);

  /// All further inputs, which are differentiable and have a leading batch axis.
  void more(const char* name, std::vector<View>& views, std::vector<View>& gradients);

  /// The value that the variable holds is the option's default.
  void option(const char* name, bool& value);
  void option(const char* name, std::int64_t& value);
  void option(const char* name, double& value);
  void option(const char* name, std::optional<std::int64_t>& value);
  void option(const char* name, std::optional<double>& value);

  /// An integer that a compiler may keep symbolic.
  Size size_option(const char* name, std::int64_t& value);

  /// A graph holds only integers and tensors. So this option has four integers for each node (its
  /// kind, its two numbers and how many tensors it takes), and those tensors are the further
  /// inputs.
  void pattern(Pattern& pattern);

  /// Each has a leading batch axis. An optional one is computed only if the caller asks for it, or
  /// if the backward function will read it.
  void result(const char* name, View& view, const Shape& shape, unsigned traits = 0);
  void result(const char* name, View& view, View& upstream, const Shape& shape,
              unsigned traits = 0);

  /// Comes last. The functions check the arguments, and run without the interpreter's lock.
  ///
  /// The last two find the tangents of the first two along directions(). That of the forward
  /// function is written to the second view of each result. An op with a `tangent` and no
  /// `backward_tangent` is linear.
  void run(const Function& forward, const Function& backward = nullptr,
           const Function& tangent = nullptr, const Function& backward_tangent = nullptr);

  const std::vector<std::vector<View>>& directions() const { return arguments_.directions; }

 private:
  const Value& next_option(const char* name, Schema::Option::Type type, const Value& fallback);

  Arguments& arguments_;
  Schema* declared_;
  std::size_t inputs_ = 0;
  std::size_t options_ = 0;
  std::size_t results_ = 0;
};

}  // namespace attention_grid::schema
