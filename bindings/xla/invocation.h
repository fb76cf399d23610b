// One call of an op, as AttentionGrid.jax describes it in the integers of an XLA attribute.
//
// The inputs, the options and the results follow each other, and for NAME_backward the upstream
// gradients and those of the inputs. After these may come directions, for the tangent of the
// backward pass or, if there are no gradients of inputs, of the forward pass. Each group is a count
// and that many items. An item is a Tag and then nothing (none), one integer (an integer or a flag,
// or the bits of a number), a count and that many integers, or for a tensor its DType, whether axes
// 1 and 2 are swapped in memory, and its shape as a count and that many integers.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "ops/schemas/schema.h"

namespace attention_grid::python::xla {

enum class Tag : std::int64_t { none, integer, number, integers, operand, result };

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

 private:
  const schema::Schema* schema_;
  schema::Arguments arguments_;
  std::vector<Tensor> tensors_;
};

}  // namespace attention_grid::python::xla
