// Finds an op's tensors in XLA's buffers.
//
// Each jax.vmap puts one more axis before those of every buffer, of size 1 where the operand is not
// mapped. The op is then called for each sample, so nothing is broadcast or copied.
#pragma once

#include <vector>

#include "xla/invocation.h"
#include "xla/resources.h"

namespace attention_grid::python::xla {

class Samples {
 public:
  /// `rank` is that of the first result without the mapped axes.
  Samples(const Invocation& invocation, ffi::RemainingArgs operands, ffi::RemainingRets results,
          std::int64_t rank);

  std::int64_t count() const { return count_; }

  /// The address of each of the invocation's tensors.
  std::vector<void*> data(std::int64_t sample) const;

 private:
  struct Source {
    ffi::AnyBuffer buffer;
    std::size_t sample_bytes;
  };

  std::vector<Source> sources_;
  std::vector<std::int64_t> mapped_;
  std::int64_t count_ = 1;
};

}  // namespace attention_grid::python::xla
