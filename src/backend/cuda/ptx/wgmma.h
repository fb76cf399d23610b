// Asynchronous matrix products of a warpgroup, four warps, for the sm_90a target.
#pragma once

#include "backend/cuda/ptx/thread.h"

namespace attention_grid::cuda::ptx {

/// Comes between ordinary accesses to a product's registers and the product.
AG_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

AG_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most the latest `kPending` committed groups are still running.
template <int kPending>
AG_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Ties registers to this point of the program, so that the compiler moves no use of a product's
/// result above the wait for it, and no arithmetic on its operands below the fence.
template <int kCount>
AG_DEVICE void pin(float (&values)[kCount]) {
  AG_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
AG_DEVICE void pin(uint32_t (&values)[kCount]) {
  AG_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

/// The inverse of load_matrices<false>().
AG_DEVICE void store_matrices(uint32_t row, const uint32_t* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

/// Sets the registers of each thread of the warpgroup, which trades them with the rest of the
/// block.
template <int kCount>
AG_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
AG_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// An asm statement must name each of the 32 or 64 accumulators, in its text and in its operands.
#define AG_TEXT_32                                                                             \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define AG_TEXT_64                                                                          \
  AG_TEXT_32                                                                                \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define AG_BIND_4(use, i) use(d[i]), use(d[(i) + 1]), use(d[(i) + 2]), use(d[(i) + 3])
#define AG_BIND_16(use, i) \
  AG_BIND_4(use, i), AG_BIND_4(use, (i) + 4), AG_BIND_4(use, (i) + 8), AG_BIND_4(use, (i) + 12)
#define AG_BIND_32(use) AG_BIND_16(use, 0), AG_BIND_16(use, 16)
#define AG_BIND_64(use) AG_BIND_32(use), AG_BIND_16(use, 32), AG_BIND_16(use, 48)
#define AG_ISSUE(type, use, n, count, text, ...)                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" AG_TEXT_##count "}, " text ";"                             \
               : AG_BIND_##count(use)                                          \
               : __VA_ARGS__)
#define AG_TYPED(...)                  \
  if constexpr (kType == DType::f16) { \
    AG_ISSUE("f16", __VA_ARGS__);      \
  } else {                             \
    AG_ISSUE("bf16", __VA_ARGS__);     \
  }
#define AG_WGMMA(...)           \
  if constexpr (kAdd) {         \
    AG_TYPED("+f", __VA_ARGS__) \
  } else {                      \
    AG_TYPED("=f", __VA_ARGS__) \
  }

/// d[64, kN] = a[64, 16] b[16, kN], plus d if `kAdd`, with a and b in shared memory. The flags say
/// that an operand's summed axis runs across its rows in memory, not along them.
template <DType kType, int kN, bool kAdd, bool kAcrossA, bool kAcrossB>
AG_DEVICE void wgmma(float* d, uint64_t a, uint64_t b) {
  static_assert(kN == 64 || kN == 128);
  if constexpr (kN == 64) {
    AG_WGMMA(64, 32, "%32, %33, %34, 1, 1, %35, %36", "l"(a), "l"(b), "n"(int{kAdd}),
             "n"(int{kAcrossA}), "n"(int{kAcrossB}))
  } else {
    AG_WGMMA(128, 64, "%64, %65, %66, 1, 1, %67, %68", "l"(a), "l"(b), "n"(int{kAdd}),
             "n"(int{kAcrossA}), "n"(int{kAcrossB}))
  }
}

/// The same with a in four registers, laid out as for mma.sync.
template <DType kType, int kN, bool kAdd, bool kAcrossB>
AG_DEVICE void wgmma(float* d, const uint32_t* a, uint64_t b) {
  static_assert(kN == 64 || kN == 128);
  if constexpr (kN == 64) {
    AG_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", "r"(a[0]), "r"(a[1]), "r"(a[2]),
             "r"(a[3]), "l"(b), "n"(int{kAdd}), "n"(int{kAcrossB}))
  } else {
    AG_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", "r"(a[0]), "r"(a[1]), "r"(a[2]),
             "r"(a[3]), "l"(b), "n"(int{kAdd}), "n"(int{kAcrossB}))
  }
}

#undef AG_TEXT_32
#undef AG_TEXT_64
#undef AG_BIND_4
#undef AG_BIND_16
#undef AG_BIND_32
#undef AG_BIND_64
#undef AG_ISSUE
#undef AG_TYPED
#undef AG_WGMMA

}  // namespace attention_grid::cuda::ptx
