// Turns the items of a call into C++ arguments.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "items.h"

namespace attention_grid::python {

namespace nb = nanobind;

/// Reads items in order. None, and every item past the end, is an argument that is left out.
/// `op` and `name` go into the error for an item that C++ cannot represent; the op checks the rest.
class Reader {
 public:
  Reader(const char* op, const Items& items) : op_(op), items_(items) {}

  std::size_t remaining() const { return items_.size - next_; }

  View tensor(const char* name);
  bool flag(const char* name);
  double number(const char* name);
  std::optional<double> optional_number(const char* name);
  std::int64_t integer(const char* name);
  std::vector<std::int64_t> integers(const char* name);

 private:
  bool has_values() const { return !items_.objects.is_valid(); }
  template <class T>
  T next_value(const char* name, const char* expected);
  template <class T>
  T read(const char* name, const char* expected);
  nb::handle next();
  std::string complaint(const char* name, const char* expected, const std::string& got) const;
  template <class T>
  T convert(nb::handle item, const char* name, const char* expected) const;

  const char* op_;
  Items items_;
  std::size_t next_ = 0;
};

}  // namespace attention_grid::python
