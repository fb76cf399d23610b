// From a flat index of threads or blocks to coordinates.
#pragma once

#include "backend/cuda/ptx/thread.h"

namespace attention_grid::cuda {

/// For operands that are not negative. A 64-bit division costs several times a 32-bit one.
AG_DEVICE int64_t quotient(int64_t a, int64_t b) {
  return (a | b) >> 32 == 0 ? static_cast<uint32_t>(a) / static_cast<uint32_t>(b) : a / b;
}

/// Removes the fastest axis, of `size` entries, from a flat index and returns its coordinate.
AG_DEVICE int32_t take_axis(int64_t& index, int64_t size) {
  const int64_t rest = quotient(index, size);
  const auto coordinate = static_cast<int32_t>(index - rest * size);
  index = rest;
  return coordinate;
}

}  // namespace attention_grid::cuda
