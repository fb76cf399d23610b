// Hands a short host array to the bodies of a policy (see policy.h).
#pragma once

#include "core/call.h"

namespace attention_grid {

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
