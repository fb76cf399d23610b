// One call of each op and its gradient, on tensors that a test supplies.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "attention_grid/context.h"
#include "support/tensor.h"

namespace attention_grid::test {

class Supplier {
 public:
  virtual ~Supplier() = default;

  /// Floats between -1 and 1, flags, or integers within [0, bound).
  virtual View input(DType dtype, const Shape& shape, std::int64_t bound) = 0;
  virtual View result(DType dtype, const Shape& shape) = 0;

  View floats(const Shape& shape) { return input(DType::f32, shape, 0); }
  View halves(const Shape& shape) { return input(DType::bf16, shape, 0); }
  View flags(const Shape& shape) { return input(DType::boolean, shape, 0); }
  View integers(const Shape& shape, std::int64_t bound) { return input(DType::i64, shape, bound); }
  View like(const View& x) { return result(x.dtype, {x.shape, x.shape + x.rank}); }
};

struct Op {
  std::string name;
  void (*call)(Supplier& supply, std::int64_t batch, const Context& context);
};

const std::vector<Op>& every_op();

}  // namespace attention_grid::test
