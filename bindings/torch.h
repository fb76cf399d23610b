// PyTorch's tensors, threads, streams and memory, reached through C interfaces that are looked up
// at run time, so that one build serves every release.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "attention_grid/context.h"
#include "dlpack.h"

namespace attention_grid::python {

namespace nb = nanobind;

/// Describes a torch.Tensor, or throws. The shape and strides belong to the tensor.
dlpack::Tensor describe(nb::handle tensor);

/// What PyTorch lends to one op on `device`. Construct it with the GIL held.
class TorchResources final : Allocator {
 public:
  explicit TorchResources(Device device);

  const Context& context() const { return context_; }

 private:
  void* allocate(std::size_t bytes, Device device) override;
  void release(void* block, Device device) noexcept override;

  Context context_;
  std::vector<dlpack::OwnedTensor*> blocks_;
};

/// Calls `op(context)` without the GIL.
template <class Op>
void launch(Device device, const Op& op) {
  const TorchResources resources(device);
  const nb::gil_scoped_release unlocked;
  op(resources.context());
}

}  // namespace attention_grid::python
