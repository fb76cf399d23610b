// PyTorch's tensors, threads, streams and memory, reached through C interfaces that are looked up
// at run time, so that one build serves every release.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <vector>

#include "attention_grid/context.h"
#include "dlpack.h"
#include "plans.h"

namespace attention_grid::python {

namespace nb = nanobind;

/// Takes over the result of a function of Python's C interface, or throws its error.
inline nb::object checked(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

/// Of a torch.Tensor. It is false, with a Python error set, if the tensor has no plain memory.
class Description {
 public:
  explicit Description(nb::handle tensor);
  ~Description();
  Description(const Description&) = delete;
  Description& operator=(const Description&) = delete;

  explicit operator bool() const { return is_valid_; }
  const dlpack::Tensor& tensor() const { return owned_ != nullptr ? owned_->tensor : borrowed_; }

 private:
  dlpack::Tensor borrowed_;
  dlpack::OwnedTensor* owned_ = nullptr;
  bool is_valid_;
};

/// Whether it is a Tensor or a Parameter, and neither a subclass nor lazily negated.
bool is_ordinary(nb::handle object);

bool requires_grad(nb::handle tensor);
bool is_grad_enabled();

/// Whether PyTorch's setting lets products of float32 lose precision.
bool allows_tf32();

/// Tells autograd that the tensors have changed.
void increment_versions(const nb::list& tensors);

/// An uninitialised tensor with the dtype, shape and dense strides of `view`, whose address it
/// sets. `neighbor` is a tensor on the view's device.
nb::object new_tensor(View& view, nb::handle neighbor);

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

/// While the benchmark holds one, the CPU ops of its thread run as they do in a C++ program: on the
/// library's own pool, `repeats` times over with no Python in between. It adds up their time.
struct OpClock {
  static inline thread_local OpClock* running = nullptr;

  int repeats = 1;
  std::chrono::duration<double> elapsed{};

  template <class Op>
  void time(const Op& op, const Context& lent) {
    const Context context = lent.executor->concurrency() == 1 ? lent : Context{.plans = lent.plans};
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) op(context);
    elapsed += std::chrono::steady_clock::now() - start;
  }
};

/// Calls `op(context)` without the GIL.
template <class Op>
void launch(Device device, const Op& op) {
  const TorchResources resources(device);
  const nb::gil_scoped_release unlocked;
  if (OpClock::running != nullptr && device.kind == DeviceKind::cpu) {
    OpClock::running->time(op, resources.context());
  } else {
    op(resources.context());
  }
}

}  // namespace attention_grid::python
