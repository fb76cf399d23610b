#include "ops/schemas/schema.h"

#include <algorithm>
#include <stdexcept>

namespace attention_grid::schema {
namespace {

using Type = Schema::Option::Type;

// Never destroyed: XLA's threads may still run an op while the process exits.
auto& table() {
  static auto* table = new std::map<std::string, Schema, std::less<>>;
  return *table;
}

const View& at(const std::vector<View>& views, std::size_t index) {
  static const View kAbsent;
  return index < views.size() ? views[index] : kAbsent;
}

template <class T>
std::optional<T> number_in(const Value& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return static_cast<T>(*flag);
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return static_cast<T>(*integer);
  if (const auto* number = std::get_if<double>(&value)) return static_cast<T>(*number);
  return {};
}

}  // namespace

Definition::Definition(const char* name, void (*describe)(Op& op)) {
  Arguments none;
  Op op(none, &table().emplace(name, Schema{describe}).first->second);
  describe(op);
}

const std::map<std::string, Schema, std::less<>>& schemas() { return table(); }

View Arguments::result(std::size_t index, const Shape& /*shape*/) { return at(results, index); }

void Arguments::run(const Schema& schema) {
  Op op(*this, nullptr);
  schema.describe(op);
}

Size Input::operator[](int axis) const {
  const View& view = at(arguments_.inputs, index_);
  if (axis < 0) axis += view.rank;
  if (axis < 0 || axis >= view.rank) return 0;
  return arguments_.with_symbol(view.shape[axis], index_, axis);
}

DType Input::dtype() const { return at(arguments_.inputs, index_).dtype; }

Shape Input::like() const {
  Shape shape(dtype());
  shape.rank = std::max(at(arguments_.inputs, index_).rank, 0);
  shape.like = static_cast<int>(index_);
  for (int axis = 0; axis < shape.rank; ++axis) shape.sizes[axis] = (*this)[axis];
  return shape;
}

Shape Input::like(const Size& width) const {
  Shape shape = like();
  if (shape.rank > 0) shape.sizes[shape.rank - 1] = width;
  return shape;
}

Input Op::input(const char* name, View& view, int batch_rank, unsigned traits) {
  if (declared_) declared_->inputs.push_back({name, traits, batch_rank});
  view = at(arguments_.inputs, inputs_);
  return {arguments_, inputs_++};
}

Input Op::input(const char* name, View& view, View& gradient, int batch_rank, unsigned traits) {
  if (const View& given = at(arguments_.gradients, inputs_)) gradient = given;
  return input(name, view, batch_rank, traits | kDifferentiable);
}

void Op::writes(std::initializer_list<Input> written, const Input& condition) {
  if (!declared_) return;
  for (const Input& input : written) declared_->inputs[input.index_].traits |= kWritten;
  declared_->writes_if = static_cast<int>(condition.index_);
}

void Op::more(const char* name, std::vector<View>& views, std::vector<View>& gradients) {
  if (declared_) declared_->more = {name, kDifferentiable};
  for (; inputs_ < arguments_.inputs.size(); ++inputs_) {
    views.push_back(arguments_.inputs[inputs_]);
    gradients.push_back(at(arguments_.gradients, inputs_));
  }
}

const Value& Op::next_option(const char* name, Type type, const Value& fallback) {
  if (!declared_) return arguments_.options.at(options_++);
  return declared_->options.emplace_back(Schema::Option{name, type, fallback}).fallback;
}

void Op::option(const char* name, bool& value) {
  value = number_in<bool>(next_option(name, Type::flag, value)).value();
}

void Op::option(const char* name, std::int64_t& value) {
  value = number_in<std::int64_t>(next_option(name, Type::integer, value)).value();
}

void Op::option(const char* name, double& value) {
  value = number_in<double>(next_option(name, Type::number, value)).value();
}

void Op::option(const char* name, std::optional<std::int64_t>& value) {
  value = number_in<std::int64_t>(next_option(name, Type::integer, {}));
}

void Op::option(const char* name, std::optional<double>& value) {
  value = number_in<double>(next_option(name, Type::number, {}));
}

Size Op::size_option(const char* name, std::int64_t& value) {
  value = number_in<std::int64_t>(next_option(name, Type::size, value)).value();
  return arguments_.with_symbol(value, options_ - 1);
}

void Op::result(const char* name, View& view, const Shape& shape, unsigned traits) {
  if (declared_) declared_->results.push_back({name, traits});
  view = arguments_.result(results_++, shape);
}

void Op::result(const char* name, View& view, View& upstream, const Shape& shape, unsigned traits) {
  upstream = at(arguments_.upstream, results_);
  result(name, view, shape, traits | kDifferentiable);
}

void Op::run(const Function& forward, const Function& backward, const Function& tangent,
             const Function& backward_tangent) {
  if (declared_) {
    declared_->has_backward = backward != nullptr;
    declared_->has_tangent = tangent != nullptr;
    declared_->is_linear = tangent != nullptr && backward_tangent == nullptr;
  }
  if (directions().empty()) return arguments_.launch(arguments_.is_backward ? backward : forward);
  const Function& function = arguments_.is_backward ? backward_tangent : tangent;
  const auto is_whole = [&](const auto& along) { return along.size() == arguments_.inputs.size(); };
  if (function == nullptr || !std::ranges::all_of(directions(), is_whole)) {
    throw std::invalid_argument("the op has no tangent along such directions");
  }
  arguments_.launch(function);
}

}  // namespace attention_grid::schema
