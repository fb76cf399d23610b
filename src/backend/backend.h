// The one way from an op to its kernels, and the one place that chooses a back end.
//
// An op states what it needs as a table of function pointers, beside its problem. Each back end
// supplies that table by specialising `kernels` in a file of the op's own, so nothing lists the
// ops:
//
//   template <>
//   LossKernels kernels() { return {cross_entropy, log_softmax, log_softmax_backward}; }
//
// A table that some back end does not supply fails the link.
#pragma once

#include <cstddef>

#include "core/call.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define AG_SUPPLIES_KERNELS(name) \
  namespace name {                \
  template <class Kernels>        \
  Kernels kernels();              \
  }

namespace attention_grid {

AG_SUPPLIES_KERNELS(cuda)  // In cuda/ or portable/.
AG_SUPPLIES_KERNELS(cpu)   // In portable/.

// In a folder of cpu/, which is compiled once for each of these that the processor's family has.
AG_SUPPLIES_KERNELS(cpu::baseline)
AG_SUPPLIES_KERNELS(cpu::baseline_f64)
AG_SUPPLIES_KERNELS(cpu::avx2)
AG_SUPPLIES_KERNELS(cpu::avx2_f64)
AG_SUPPLIES_KERNELS(cpu::avx512)
AG_SUPPLIES_KERNELS(cpu::avx512_bf16)
AG_SUPPLIES_KERNELS(cpu::neon)
AG_SUPPLIES_KERNELS(cpu::neon_bf16)
AG_SUPPLIES_KERNELS(cpu::neon_f64)

namespace cuda {

/// Scratch memory from the stream's pool, for callers that bring no allocator.
void* allocate(std::size_t bytes, Device device, void* stream);
void release(void* block, Device device, void* stream) noexcept;

/// In a build without CUDA, throws and says how to rebuild.
[[noreturn]] void refuse();

}  // namespace cuda

/// For tensors of a floating dtype.
struct ElementwiseKernels {
  void (*fill)(const Strided& tensor, Extents extents, double value, Call&);
  void (*add)(const Strided& sum, const Strided& term, Extents extents, Call&);
};

/// The back end of a call.
class Backend {
 public:
  /// Starts a call on `device`. It keeps the instruction set that is current now.
  static Call begin(const Context& context, Device device);

  explicit Backend(Call& call) : call_(call) {}

  /// Kernels that are written once for all back ends.
  template <class Kernels>
  Kernels kernels() const {
    return call_.on_host() ? cpu::kernels<Kernels>() : cuda_kernels<Kernels>();
  }

  /// Kernels that the CPU has for each instruction set, for tensors of `dtype`.
  template <class Kernels>
  Kernels kernels(DType dtype) const {
    return call_.on_host() ? cpu_kernels<Kernels>(call_.isa(), dtype) : cuda_kernels<Kernels>();
  }

  void fill(const Strided& tensor, Extents extents, double value) const {
    kernels<ElementwiseKernels>().fill(tensor, extents, value, call_);
  }

  void zero(const Strided& tensor, Extents extents) const { fill(tensor, extents, 0); }

  /// Adds `term` to `sum`, which has the same dtype or f32 for one of 16 bits.
  void add(const Strided& sum, const Strided& term, Extents extents) const {
    kernels<ElementwiseKernels>().add(sum, term, extents, call_);
  }

  template <class Kernels>
  static Kernels cpu_kernels(Isa isa, DType dtype) {
    const bool f64 = dtype == DType::f64;
    switch (isa) {
#if defined(__x86_64__)
      case Isa::avx512_bf16:
        if (dtype == DType::bf16) return cpu::avx512_bf16::kernels<Kernels>();
        [[fallthrough]];
      case Isa::avx512:
        if (!f64) return cpu::avx512::kernels<Kernels>();
        [[fallthrough]];
      case Isa::avx2:
        return f64 ? cpu::avx2_f64::kernels<Kernels>() : cpu::avx2::kernels<Kernels>();
#elif defined(__aarch64__)
      case Isa::neon_bf16:
        if (dtype == DType::bf16) return cpu::neon_bf16::kernels<Kernels>();
        [[fallthrough]];
      case Isa::neon:
        return f64 ? cpu::neon_f64::kernels<Kernels>() : cpu::neon::kernels<Kernels>();
#endif
      default:
        return f64 ? cpu::baseline_f64::kernels<Kernels>() : cpu::baseline::kernels<Kernels>();
    }
  }

 private:
  template <class Kernels>
  static Kernels cuda_kernels() {
#ifdef AG_WITH_CUDA
    return cuda::kernels<Kernels>();
#else
    cuda::refuse();
#endif
  }

  Call& call_;
};

}  // namespace attention_grid
