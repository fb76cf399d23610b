// The shapes of results, in terms that hold for a compiler's symbolic sizes too.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <utility>

#include "attention_grid/view.h"

namespace attention_grid::schema {

struct Size;

/// A framework's expression for a size.
class Symbol {
 public:
  virtual ~Symbol() = default;

  /// That of `a sign b`, where one of the two has this symbol.
  virtual std::shared_ptr<const Symbol> combine(const Size& a, char sign, const Size& b) const = 0;
};

/// Arithmetic on sizes never fails. If the arguments make no sense, the op refuses them before it
/// looks at a result.
struct Size {
  Size(std::int64_t value = 0, std::shared_ptr<const Symbol> symbol = {})
      : value(value), symbol(std::move(symbol)) {}

  std::int64_t value;  ///< With a symbol it is only an example, on which nothing may branch.
  std::shared_ptr<const Symbol> symbol;
};

Size operator+(const Size& a, const Size& b);
Size operator-(const Size& a, const Size& b);
Size operator*(const Size& a, const Size& b);
Size operator/(const Size& a, const Size& b);  ///< For sizes that are not negative.

struct Shape {
  Shape(DType dtype, std::initializer_list<Size> sizes = {});

  /// With no memory. A negative size counts as 0.
  View view() const;

  DType dtype;
  int rank;
  Size sizes[View::kMaxRank];
  int like = -1;  ///< The input whose rows lie in the same order in memory, or -1 for row-major.
};

/// The axes of a new tensor from the outermost to the innermost: its rows are contiguous, and lie
/// in the order of the rows of `like`. A model that keeps [B, N, H, D] in memory can then merge the
/// heads of a result without a copy.
std::array<int, View::kMaxRank> memory_order(const View& like);

/// Gives `view` dense strides in that order.
void lay_out(View& view, const View& like = {});

}  // namespace attention_grid::schema
