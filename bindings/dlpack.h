// The part of the DLPack 1.x C exchange interface that the bindings use. nanobind declares the
// tensor itself.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>

namespace attention_grid::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::int32_t kCpu = nanobind::device::cpu::value;
inline constexpr std::int32_t kCuda = nanobind::device::cuda::value;

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct OwnedTensor {
  Version version;
  void* owner;
  void (*release)(OwnedTensor* self);
  std::uint64_t flags;
  Tensor tensor;
};

/// Each function returns 0 on success. All but `allocate` need the GIL and fail with a Python
/// error.
struct Exchange {
  using Report = void (*)(void* state, const char* kind, const char* message);

  Version version;
  const void* older;
  int (*allocate)(Tensor* prototype, OwnedTensor** tensor, void* state, Report report);
  int (*share)(void* object, OwnedTensor** tensor);
  int (*adopt)(OwnedTensor* tensor, void** object);
  int (*describe)(void* object, Tensor* tensor);  ///< May be null.
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

}  // namespace attention_grid::python::dlpack
