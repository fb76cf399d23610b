#pragma once

#include <stdexcept>
#include <string>

namespace attention_grid {

/// "op: complaint, got actual". A caller whose arguments have other names can say it again in them.
struct BadArgument : std::invalid_argument {
  BadArgument(const std::string& op, const std::string& name, const std::string& expectation,
              const std::string& actual)
      : std::invalid_argument(op + ": " + name + " must " + expectation + ", got " + actual),
        name(name),
        expectation(expectation),
        actual(actual) {}

  std::string name;
  std::string expectation;
  std::string actual;
};

}  // namespace attention_grid
