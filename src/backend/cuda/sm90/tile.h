// Tiles in shared memory, and their products on the tensor cores.
//
// A warpgroup's result is 64 rows by N columns in N / 2 floats per thread. Warp w has rows 16w to
// 16w + 15, and its lane 4g + t has, at index 4j + 2r + e, row g + 8r and column 8j + 2t + e.
// Rounded in pairs, the same registers are the left operand of a further product.
#pragma once

#include "backend/cuda/common/elements.h"
#include "backend/cuda/ptx/copy.h"
#include "backend/cuda/ptx/numbers.h"
#include "backend/cuda/ptx/warp.h"
#include "backend/cuda/ptx/wgmma.h"

namespace attention_grid::cuda::sm90 {

inline constexpr int kPanel = 64;  ///< Columns.
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kStep = 16;  ///< The terms that one instruction sums.

/// Part of a tile of `kRows` rows as wgmma reads it. The summed axis runs along the rows, or, if
/// `kAcross`, across them.
template <int kRows, bool kAcross>
struct Operand {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

  uint32_t address;

  /// For step `step` of the sum, from entry `first` of the other axis on. The fields, in units of
  /// 16 bytes: the address, the distance between panels (bit 16) and that between groups of 8 rows
  /// (bit 32). Bit 62 selects the 128-byte swizzle.
  AG_DEVICE uint64_t descriptor(int step, int first = 0) const {
    const int row = kAcross ? step * kStep : first;
    const int column = kAcross ? first : step * kStep;
    const int offset = column / kPanel * kPanelBytes + row * kPanelRowBytes + column % kPanel * 2;
    const uint32_t low = (address & 0x3FFFF) / 16 + offset / 16 + (kPanelBytes / 16 << 16);
    return uint64_t{1} << 62 | uint64_t{8 * kPanelRowBytes / 16} << 32 | low;
  }
};

/// 16-bit elements, stored as panels of 64 columns. The 16-byte chunk c of a panel's row r lies at
/// place c ^ (r % 8), so that the same chunk of eight rows covers all banks.
template <int kRows, int kColumns>
struct alignas(1024) SharedTile {
  uint8_t panels[kColumns / kPanel][kRows][kPanelRowBytes];

  /// The start of a row in the panel that holds `column`.
  AG_DEVICE uint32_t address(int row, int column) const {
    return ptx::shared_address(this) + (column / kPanel * kRows + row) * kPanelRowBytes;
  }

  AG_DEVICE uint32_t chunk_address(int row, int chunk) const {
    return address(row, chunk * 8) + ((chunk ^ row) & 7) * 16;
  }

  AG_DEVICE Operand<kRows, false> rows_from(int row) const { return {address(row, 0)}; }
  AG_DEVICE Operand<kRows, true> columns_from(int column) const { return {address(0, column)}; }

  /// Reads a warp's 16 rows, from `first` on, as a left operand.
  template <int kCount>
  AG_DEVICE void read(int first, uint32_t (&to)[kCount]) const {
    AG_UNROLL
    for (int step = 0; step < kCount / 4; ++step) {
      ptx::load_matrices<false>(
          reinterpret_cast<uint32_t(&)[4]>(to[4 * step]),
          chunk_address(first + ptx::lane() % 16, 2 * step + ptx::lane() / 16));
    }
  }

  AG_DEVICE void write(int first, const uint32_t (&from)[kColumns / 4]) {
    AG_UNROLL
    for (int step = 0; step < kColumns / kStep; ++step) {
      ptx::store_matrices(chunk_address(first + ptx::lane() % 16, 2 * step + ptx::lane() / 16),
                          from + 4 * step);
    }
  }
};

template <DType kType, int kN, bool kAdd, int kRowsA, bool kAcrossA, int kRows, bool kAcross>
AG_DEVICE void multiply_step(float* d, Operand<kRowsA, kAcrossA> a, Operand<kRows, kAcross> b,
                             int step, int first) {
  ptx::wgmma<kType, kN, kAdd, kAcrossA, kAcross>(d, a.descriptor(step), b.descriptor(step, first));
}

template <DType kType, int kN, bool kAdd, int kRows, bool kAcross>
AG_DEVICE void multiply_step(float* d, const uint32_t* a, Operand<kRows, kAcross> b, int step,
                             int first) {
  ptx::wgmma<kType, kN, kAdd, kAcross>(d, a + 4 * step, b.descriptor(step, first));
}

enum class Result : uint8_t { set, add };

/// Starts d = a b or d += a b, a sum of `kTerms` terms, as one group for wgmma_wait(). `a` is an
/// Operand or packed registers.
template <DType kType, int kTerms, Result kResult, int kCount, class A, class B>
AG_DEVICE void multiply(float (&d)[kCount], const A& a, B b) {
  constexpr int kN = kCount % 64 == 0 ? 128 : 64;
  if constexpr (kResult == Result::add) ptx::pin(d);
  ptx::wgmma_fence();
  AG_UNROLL
  for (int step = 0; step < kTerms / kStep; ++step) {
    AG_UNROLL
    for (int first = 0; first < 2 * kCount; first += kN) {
      if (kResult == Result::set && step == 0) {
        multiply_step<kType, kN, false>(d + first / 2, a, b, step, first);
      } else {
        multiply_step<kType, kN, true>(d + first / 2, a, b, step, first);
      }
    }
  }
  ptx::wgmma_commit();
}

/// Waits for all but the latest `kPending` products; `results` are those that are then ready.
template <int kPending, class... Results>
AG_DEVICE void finish(Results&... results) {
  ptx::wgmma_wait<kPending>();
  (ptx::pin(results), ...);
}

template <DType kType, int kCount>
AG_DEVICE void pack(const float (&values)[2 * kCount], uint32_t (&pairs)[kCount]) {
  AG_UNROLL
  for (int i = 0; i < kCount; ++i) pairs[i] = ptx::pack<kType>(values[2 * i], values[2 * i + 1]);
  ptx::pin(pairs);
}

template <int kCount>
AG_DEVICE void set_to_zero(float (&values)[kCount]) {
  AG_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] = 0;
}

/// Which of a thread's two rows an index of a result belongs to.
AG_DEVICE constexpr int row_of(int index) { return index / 2 % 2; }

/// Writes a thread's row `r` of a result, times `factor`, to the first `width` columns at `to`, if
/// `exists`. A factor of 0 gives zeros, whatever the result holds. A warp-wide call.
template <DType kType, int kCount>
AG_DEVICE void store_row(const float (&values)[kCount], int r, float factor, uint16_t* to,
                         int width, bool exists) {
  const int t = ptx::lane() % 4;
  AG_UNROLL
  for (int first = 0; first < kCount / 4; first += 4) {
    uint32_t words[4];
    AG_UNROLL
    for (int j = 0; j < 4; ++j) {
      const float* pair = values + 4 * (first + j) + 2 * r;
      words[j] = factor == 0 ? 0 : ptx::pack<kType>(pair[0] * factor, pair[1] * factor);
    }
    // A transpose among the row's four lanes leaves each with 16 bytes in one piece.
    AG_UNROLL
    for (int distance = 1; distance < 4; distance *= 2) {
      const bool upper = (t & distance) != 0;
      AG_UNROLL
      for (int j = 0; j < 4; ++j) {
        if ((j & distance) != 0) continue;
        const uint32_t got = ptx::exchange(upper ? words[j] : words[j + distance], distance);
        words[j] = upper ? got : words[j];
        words[j + distance] = upper ? words[j + distance] : got;
      }
    }
    if (const int column = 8 * (first + t); exists && column < width) {
      *reinterpret_cast<Words*>(to + column) = {words[0], words[1], words[2], words[3]};
    }
  }
}

}  // namespace attention_grid::cuda::sm90
