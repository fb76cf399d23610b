// One call of an op, as AttentionGrid.jax describes it in the integers of an XLA attribute.
//
// The op's groups of arguments follow each other, each as a count and that many items. An item is a
// Tag and then nothing (none), one integer (flag, integer, the bits of a number), a count and that
// many integers, or for a tensor its DType, whether axes 1 and 2 are swapped in memory, and its
// shape as a count and that many integers.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "op.h"

namespace attention_grid::python::xla {

enum class Tag : std::int64_t { none, flag, integer, number, integers, operand, result };

class Invocation {
 public:
  struct Tensor {
    bool is_result;
    std::size_t bytes;
  };

  /// Throws if the op is unknown or the codes are malformed.
  Invocation(std::string_view op, std::span<const std::int64_t> integers);

  /// In the order of the codes, which is also that of XLA's operands and that of its results.
  const std::vector<Tensor>& tensors() const { return tensors_; }

  /// `data` has an address for each tensor.
  void run(std::span<void* const> data, Device device, const Context& context) const;

  /// Throws std::invalid_argument if the op refuses these shapes, dtypes or options.
  void validate() const;

 private:
  std::variant<Forward, Backward> op_;
  std::vector<Value> values_;
  std::vector<std::size_t> group_starts_;
  std::vector<Tensor> tensors_;
};

}  // namespace attention_grid::python::xla
