// Tensors and scratch memory at addresses that the host faults on, as it does on a GPU's.
#pragma once

#include <set>

#include "every_op.h"

namespace attention_grid::test {

class Unreadable final : public Supplier, public Allocator {
 public:
  explicit Unreadable(int device_index) : device_{DeviceKind::cuda, device_index} {}

  View input(DType dtype, const Shape& shape, std::int64_t /*bound*/) override {
    return result(dtype, shape);
  }

  View result(DType dtype, const Shape& shape) override {
    View view{next_address(), dtype, device_, static_cast<int>(shape.size())};
    std::int64_t stride = 1;
    for (int axis = view.rank - 1; axis >= 0; stride *= shape[axis--]) {
      view.shape[axis] = shape[axis];
      view.strides[axis] = stride;
    }
    return view;
  }

  void* allocate(std::size_t /*bytes*/, Device /*device*/) override {
    return *held_.insert(next_address()).first;
  }

  void release(void* block, Device /*device*/) noexcept override { held_.erase(block); }

  std::size_t blocks_held() const { return held_.size(); }

 private:
  /// No process has memory from 2^52 up.
  void* next_address() {
    address_ += std::uintptr_t{1} << 44;
    return reinterpret_cast<void*>(address_);  // NOLINT(performance-no-int-to-ptr)
  }

  Device device_;
  std::uintptr_t address_ = std::uintptr_t{1} << 52;
  std::set<void*> held_;
};

}  // namespace attention_grid::test
