// The host version of src/backend/cuda/ptx/thread.h, with the parts of CUDA C++ that the kernels
// use.
#pragma once

#include <bit>
#include <cmath>
#include <type_traits>
#include <utility>

#include "core/portable.h"
#include "fibres.h"
#include "proxies.h"

#define AG_DEVICE inline
#define AG_UNROLL
#define AG_NO_UNROLL

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names.
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define AG_OUT_OF_LINE

namespace attention_grid::cuda {

inline constexpr const host::Index& threadIdx = host::running.thread;
inline constexpr const host::Index& blockIdx = host::running.block;

inline void __syncthreads() { host::meet_block(); }

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<uint32_t>(bits)); }
inline int __clzll(int64_t bits) { return std::countl_zero(static_cast<uint64_t>(bits)); }

template <class T>
T atomicAdd(T* sum, std::type_identity_t<T> term) {
  return std::exchange(*sum, *sum + term);
}

template <class T>
void atomicOr(T* bits, std::type_identity_t<T> more) {
  *bits |= more;
}

template <class T>
void atomicMin(T* least, std::type_identity_t<T> value) {
  *least = lesser(*least, value);
}

template <class T>
void atomicMax(T* most, std::type_identity_t<T> value) {
  *most = greater(*most, value);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace ptx {

namespace proxies = host::proxies;
using proxies::Use;

template <class T>
T& shared_memory() {
  return *reinterpret_cast<T*>(host::running.shared);
}

}  // namespace ptx
}  // namespace attention_grid::cuda
