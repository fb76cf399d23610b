// Draws the arguments of a call, and spoils some of them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/random.h"
#include "support/tensor.h"

namespace attention_grid::test {

/// Batch, heads, KV heads, queries, keys, and the widths of q and of v.
struct AxisSizes {
  std::int64_t b = 2, h = 4, g = 2, n = 5, m = 12, d = 8, e = 6;
};

/// Way number `way`, modulo their count, for the argument that is drawn in place `argument`.
struct Spoil {
  int argument;
  int way;
};

/// The same seed gives the same values and spoils, whatever `strided` is.
class Arguments {
 public:
  static constexpr int kWays = 24;

  Arguments(std::uint64_t seed, AxisSizes sizes, DType dtype, bool strided,
            std::vector<Spoil> spoils = {});

  /// Floats within [0.25, 1.25), booleans that are mostly true, or integers within [0, high].
  View input(const char* name, DType type, const Shape& shape, std::int64_t high = 0);

  /// Integers that rise from 0 by `step`, in row-major order.
  View rising(const char* name, const Shape& shape, std::int64_t step);

  /// Starts with values that depend on `strided`, so that an element left unwritten shows.
  View output(const char* name, DType type, const Shape& shape);

  /// An output that need not be written whole.
  View opaque(const char* name, DType type, const Shape& shape);

  /// An input that the op also writes.
  View updated(const char* name, DType type, const Shape& shape);

  /// Says that the later outputs may lie over an input.
  void allow_in_place() { in_place_ = true; }

  double number(const char* name, double value);
  std::int64_t integer(const char* name, std::int64_t value);

  int count() const { return static_cast<int>(names_.size()); }
  const std::vector<std::string>& names() const { return names_; }

  /// The arguments that no op may accept.
  const std::vector<std::string>& invalid() const { return invalid_; }
  const std::string& history() const { return history_; }

  /// Of each tensor, or of those that the op must write.
  std::vector<std::vector<double>> values(bool results_only) const;
  bool gaps_are_untouched() const;

  const AxisSizes sizes;
  const DType dtype;
  const DType wide;  ///< The accumulator dtype.

 private:
  enum class Use : std::uint8_t { read, write, opaque, update };

  View tensor(const char* name, DType type, Shape shape, Use use,
              const std::function<double(std::int64_t)>& value);

  /// Registers the next argument, and returns its way or -1.
  int next(const char* name);
  void spoil_view(View& view, int way, int axis, Use use);

  Random random_;
  Random layouts_;
  bool strided_;
  bool in_place_ = false;
  std::vector<Spoil> spoils_;
  std::vector<std::string> names_;
  std::vector<std::string> invalid_;
  std::string history_;
  std::vector<std::pair<Tensor, Use>> tensors_;
};

}  // namespace attention_grid::test
