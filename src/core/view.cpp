#include "attention_grid/view.h"

#include <stdexcept>
#include <string>

namespace attention_grid {

View contiguous_view(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                     Device device) {
  if (shape.size() > View::kMaxRank) {
    throw std::invalid_argument("contiguous_view: shape must have at most 5 axes, got " +
                                std::to_string(shape.size()));
  }
  View view{const_cast<void*>(data), dtype, device, static_cast<int>(shape.size())};
  std::uint64_t stride = 1;  // Unsigned, so that an absurd shape reaches the op that refuses it.
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape.begin()[axis];
    view.strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(view.shape[axis]);
  }
  return view;
}

}  // namespace attention_grid
