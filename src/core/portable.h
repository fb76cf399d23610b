// Small pieces that host code, CUDA kernels and the per-ISA CPU kernels all use.
#pragma once

#include <cstdint>

#include "attention_grid/view.h"

// Shared functions are always inlined: of several out-of-line copies the linker keeps any one, and
// could hand an old processor the copy that was compiled for AVX-512.
#ifdef __CUDACC__
#define AG_INLINE __host__ __device__ __forceinline__
#else
#define AG_INLINE inline __attribute__((always_inline))
#endif

namespace attention_grid {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

template <class T>
AG_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
AG_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
AG_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
AG_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
AG_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

AG_INLINE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::i64:
      return 8;
    case DType::f32:
    case DType::i32:
      return 4;
    case DType::bf16:
    case DType::f16:
      return 2;
    default:
      return 1;
  }
}

/// A validated tensor on the axes [batch, head, row, column]. Strides count elements, and are 0 on
/// axes that the tensor lacks or broadcasts. `data` is null when the argument was left out.
struct Strided {
  void* data = nullptr;
  DType dtype = DType::f32;
  int64_t batch = 0;
  int64_t head = 0;
  int64_t row = 0;
  int64_t column = 0;

  AG_INLINE explicit operator bool() const { return data != nullptr; }
  bool operator==(const Strided&) const = default;

  AG_INLINE int64_t offset(int64_t b, int64_t h, int64_t i = 0, int64_t j = 0) const {
    return b * batch + h * head + i * row + j * column;
  }

  template <class T>
  AG_INLINE T* at(int64_t b, int64_t h, int64_t i = 0, int64_t j = 0) const {
    return static_cast<T*>(data) + offset(b, h, i, j);
  }

  /// An element of an i32 or i64 tensor.
  AG_INLINE int64_t integer(int64_t b, int64_t h, int64_t i = 0, int64_t j = 0) const {
    return dtype == DType::i32 ? *at<int32_t>(b, h, i, j) : *at<int64_t>(b, h, i, j);
  }

  /// An element of a boolean tensor.
  AG_INLINE bool flag(int64_t b, int64_t h, int64_t i = 0, int64_t j = 0) const {
    return *at<uint8_t>(b, h, i, j) != 0;
  }
};

/// The sizes of the four axes of a Strided.
struct Extents {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t rows = 1;
  int64_t columns = 1;

  AG_INLINE int64_t row_count() const { return batch * heads * rows; }
};

}  // namespace attention_grid
