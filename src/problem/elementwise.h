// Bodies in which no element depends on another.
#pragma once

#include "core/call.h"
#include "core/chunk.h"

namespace attention_grid {

template <class RowChunk>
struct Fill {
  Strided tensor;
  Extents extents;
  double value;

  AG_INLINE void operator()(int64_t row, int64_t piece) const {
    const auto real = static_cast<typename RowChunk::Real>(value);
    RowChunk(extents, row, piece).write(tensor, [real](int /*column*/) { return real; });
  }
};

template <class RowChunk>
struct Add {
  Strided sum;
  Strided term;
  Extents extents;

  AG_INLINE void operator()(int64_t row, int64_t piece) const {
    using Real = typename RowChunk::Real;
    const RowChunk chunk(extents, row, piece);
    Real values[RowChunk::kSize];
    chunk.read(sum, [&](int i, Real value) { values[i] = value; });
    chunk.read(term, [&](int i, Real value) { values[i] += value; });
    chunk.write(sum, [&](int i) { return values[i]; });
  }
};

struct AddWidened {
  Strided sum;
  Strided term;
  Extents extents;

  AG_INLINE void operator()(int64_t row, int64_t column) const {
    const RowIndex at(extents, row);
    static_cast<float*>(sum.data)[at.in(sum, column)] +=
        load_real<float>(term, at.in(term, column));
  }
};

struct ClampLengths {
  Strided lengths;
  int32_t keys;
  int32_t* result;

  AG_INLINE void operator()(int64_t /*row*/, int64_t b) const {
    result[b] = static_cast<int32_t>(clamped<int64_t>(lengths.integer(b, 0), 0, keys));
  }
};

template <class T>
struct CopyFromParameters {
  static constexpr int64_t kCapacity = 2048 / sizeof(T);

  T items[kCapacity];
  T* target;

  AG_INLINE void operator()(int64_t /*row*/, int64_t i) const { target[i] = items[i]; }
};

/// A short host array where bodies can read it. Unlike a copy from host memory, kernel parameters
/// need no synchronisation and can be captured in a CUDA graph.
template <class Policy, class T>
const T* share_with_device(const T* items, int64_t count, Call& call) {
  if constexpr (Policy::kOnHost) {
    return items;
  } else {
    T* target = call.allocate<T>(count);
    CopyFromParameters<T> copy{};
    for (int64_t first = 0; first < count; first += copy.kCapacity) {
      const int64_t size = lesser(count - first, copy.kCapacity);
      for (int64_t i = 0; i < size; ++i) copy.items[i] = items[first + i];
      copy.target = target + first;
      Policy(call).for_each(1, size, 10, copy);
    }
    return target;
  }
}

}  // namespace attention_grid
