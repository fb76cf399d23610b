// The gradient of the weights, summed in an order that does not depend on the threads.
#pragma once

#include "backend/cpu/aft/tiling.h"

namespace attention_grid::cpu::AG_TARGET::aft {

/// Tasks that would add to the same weights each add to a zeroed copy of the gradient.
class Slabs {
 public:
  Slabs(const Tiling& tiling, const Strided& gradient, Call& call);

  Strided of(int64_t task) const;

  /// Adds up the copies, once all tasks are done.
  void reduce(Call& call) const;

 private:
  const Tiling& tiling_;
  const Strided& gradient_;
  Strided first_;
  int64_t size_ = 0;
  int64_t by_chunk_ = 1;
  int64_t by_group_ = 1;
  int64_t count_ = 1;  // Of copies, which is the product of those.
};

}  // namespace attention_grid::cpu::AG_TARGET::aft
