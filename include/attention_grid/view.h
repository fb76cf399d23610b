// Non-owning descriptions of the caller's tensors.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace attention_grid {

enum class DType : std::uint8_t { f32, f64, bf16, f16, boolean, i32, i64, i8 };

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// A strided tensor. A default-constructed view stands for an argument that is left out.
/// Inputs may have any strides, zero included, and are never written. Outputs may have any
/// strides under which no two elements share an address.
struct View {
  static constexpr int kMaxRank = 5;

  void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  int rank = -1;
  std::int64_t shape[kMaxRank] = {};
  std::int64_t strides[kMaxRank] = {};  ///< In elements.

  explicit operator bool() const { return rank >= 0; }
};

/// A view of row-major memory.
View contiguous_view(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                     Device device = {});

/// The dtype in which sums over `dtype` are kept: f64 for f64, f32 for the other floating types.
constexpr DType accumulator_dtype(DType dtype) {
  return dtype == DType::f64 ? DType::f64 : DType::f32;
}

}  // namespace attention_grid
