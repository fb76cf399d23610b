// One group of an op's arguments, as PyTorch or XLA hands it over.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include "attention_grid/context.h"

namespace attention_grid::python {

/// An argument that needs no interpreter. The first alternative stands for None.
using Value =
    std::variant<std::monostate, View, bool, std::int64_t, double, std::vector<std::int64_t>>;

/// Refers to a Python tuple with PyTorch's tensors, or to values that come with their resources.
struct Items {
  Items(const nanobind::tuple& tuple) : objects(tuple), size(tuple.size()) {}
  Items(std::span<const Value> values, const Context& context)
      : values(values.data()), size(values.size()), context(&context) {}

  nanobind::handle objects;
  const Value* values = nullptr;
  std::size_t size;
  const Context* context = nullptr;
};

}  // namespace attention_grid::python
