// Matrix products of one warp, with the result in registers.
#pragma once

#include "backend/cuda/ptx/mma.h"
#include "backend/cuda/ptx/warp.h"
#include "backend/cuda/sm80/shared_tile.h"

namespace attention_grid::cuda::sm80 {

/// A warp's matrix of 16 kM rows by 8 kN columns. Lane 4g + t holds, at [m][n][i], row
/// 16m + g + 8 (i / 2) and column 8n + 2t + i % 2.
template <int kM, int kN>
using Sums = float[kM][kN][4];

AG_DEVICE int lane_row() { return ptx::lane() / 4; }
AG_DEVICE int lane_column() { return ptx::lane() % 4 * 2; }

/// Calls `visit(m, n, i)` for each entry that a lane holds.
template <int kM, int kN, class Visit>
AG_DEVICE void for_each_entry(const Sums<kM, kN>& /*sums*/, const Visit& visit) {
  AG_UNROLL
  for (int m = 0; m < kM; ++m) {
    AG_UNROLL
    for (int n = 0; n < kN; ++n) {
      AG_UNROLL
      for (int i = 0; i < 4; ++i) visit(m, n, i);
    }
  }
}

/// The depth of one tensor-core instruction.
template <DType kType>
inline constexpr int kDepth = kType == DType::f32 ? 8 : 16;

enum class Side : uint8_t { left, right };

/// Whether the depth, the axis that a product sums over, runs along a tile's rows or down them.
enum class Depth : uint8_t { along, down };

/// A factor in shared memory, from `first` on along its outer axis: rows of the product for the
/// left factor, columns for the right. `first` is a multiple of the extent that is read.
template <Side kSide, Depth kRuns, class Tile>
class SharedFactor {
 public:
  static constexpr DType kType = Tile::kType;

  // A sum may take its terms in any order. For f32, lane 4g + t takes depths 2t and 2t + 1, so that
  // a result serves as a left factor without moving between lanes.
  AG_DEVICE SharedFactor(Tile& tile, int first) {
    constexpr bool kWords = kType == DType::f32;
    const int matrix = ptx::lane() / 8;
    const int row = ptx::lane() % 8;
    const int outer = kWords ? lane_row() : 8 * outer_half(matrix) + (kAlong ? row : 0);
    const int depth = kWords ? lane_column() : 8 * depth_half(matrix) + (kAlong ? 0 : row);
    address_ = ptx::shared_address(kAlong ? &tile.word(first + outer, depth)
                                          : &tile.word(depth, first + outer));
  }

  /// Loads 16 outer indices from `outer` on by one instruction's depth from `depth` on.
  AG_DEVICE void load(uint32_t (&fragment)[4], int outer, int depth) const {
    if constexpr (kType == DType::f32) {
      AG_UNROLL
      for (int i = 0; i < 4; ++i) {
        fragment[i] = ptx::load_word(moved(outer + 8 * outer_half(i), depth + depth_half(i)));
      }
    } else {
      ptx::load_matrices<!kAlong>(fragment, moved(outer, depth));
    }
  }

 private:
  static constexpr bool kAlong = kRuns == Depth::along;

  AG_DEVICE static int outer_half(int i) { return kSide == Side::left ? i % 2 : i / 2; }
  AG_DEVICE static int depth_half(int i) { return kSide == Side::left ? i / 2 : i % 2; }

  /// The lane's start and the distances have no bits in common, so the tile's swizzle comes down to
  /// one exclusive or, and few addresses need registers.
  AG_DEVICE uint32_t moved(uint32_t outer, uint32_t depth) const {
    const uint32_t row = kAlong ? outer : depth;
    const uint32_t byte = (kAlong ? depth : outer) * sizeof(typename Tile::T);
    return (address_ ^ (byte / 16 ^ row) % 8 * 16) + (byte / 128 * Tile::kRows + row) * 128 +
           byte % 16;
  }

  uint32_t address_;
};

template <Depth kRuns, class Tile>
AG_DEVICE auto left_factor(Tile& tile, int first) {
  return SharedFactor<Side::left, kRuns, Tile>(tile, first);
}

template <Depth kRuns, class Tile>
AG_DEVICE auto right_factor(Tile& tile, int first) {
  return SharedFactor<Side::right, kRuns, Tile>(tile, first);
}

/// An earlier result as the left factor.
template <DType kType, int kM, int kN>
struct HeldFactor {
  const Sums<kM, kN>& sums;

  AG_DEVICE void load(uint32_t (&fragment)[4], int outer, int depth) const {
    const auto& tiles = sums[outer / 16];
    AG_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kType == DType::f32) {
        fragment[i] = __float_as_uint(tiles[depth / 8][i % 2 * 2 + i / 2]);
      } else {
        const float* pair = tiles[depth / 8 + i / 2] + i % 2 * 2;
        fragment[i] = ptx::pack<kType>(pair[0], pair[1]);
      }
    }
  }
};

/// Floats as sums of two tf32 numbers, which together keep 22 bits.
struct SplitFragment {
  uint32_t high[4];
  uint32_t low[4];

  AG_DEVICE explicit SplitFragment(const uint32_t (&fragment)[4]) {
    AG_UNROLL
    for (int i = 0; i < 4; ++i) {
      high[i] = (fragment[i] + 0x1000) & 0xFFFFE000;
      low[i] = __float_as_uint(__uint_as_float(fragment[i]) - __uint_as_float(high[i]));
    }
  }
};

/// `right` holds two fragments of 8 columns; `half` picks one.
template <DType kType>
AG_DEVICE void multiply_fragments(float (&sums)[4], const uint32_t (&left)[4],
                                  const uint32_t (&right)[4], int half) {
  if constexpr (kType == DType::f32) {
    // Tensor cores add by truncation, which would bias a long sum, so only short ones stay there.
    const SplitFragment a(left);
    const SplitFragment b(right);
    float product[4] = {};
    ptx::mma<kType>(product, a.low, b.high[2 * half], b.high[2 * half + 1]);
    ptx::mma<kType>(product, a.high, b.low[2 * half], b.low[2 * half + 1]);
    ptx::mma<kType>(product, a.high, b.high[2 * half], b.high[2 * half + 1]);
    AG_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += product[i];
  } else {
    ptx::mma<kType>(sums, left, right[2 * half], right[2 * half + 1]);
  }
}

template <int kM, int kN, class Left, class Right>
AG_DEVICE void multiply_step(Sums<kM, kN>& sums, const Left& left, const Right& right, int depth) {
  uint32_t rows[kM][4];
  AG_UNROLL
  for (int m = 0; m < kM; ++m) left.load(rows[m], 16 * m, depth);
  AG_UNROLL
  for (int n = 0; n < kN; n += 2) {
    uint32_t columns[4];
    right.load(columns, 8 * n, depth);
    AG_UNROLL
    for (int m = 0; m < kM; ++m) {
      multiply_fragments<Right::kType>(sums[m][n], rows[m], columns, 0);
      multiply_fragments<Right::kType>(sums[m][n + 1], rows[m], columns, 1);
    }
  }
}

/// sums += left . right over `kLength` depths.
template <int kLength, int kM, int kN, class Left, class Right>
AG_DEVICE void multiply(Sums<kM, kN>& sums, const Left& left, const Right& right) {
  // An f32 step is long enough as it is, but only unrolled code can index registers.
  if constexpr (Right::kType == DType::f32 && !requires { left.sums; }) {
    AG_NO_UNROLL
    for (int depth = 0; depth < kLength; depth += 8) multiply_step(sums, left, right, depth);
  } else {
    AG_UNROLL
    for (int depth = 0; depth < kLength; depth += kDepth<Right::kType>) {
      multiply_step(sums, left, right, depth);
    }
  }
}

/// Writes a warp's result into a tile, rounded to its dtype, with its corner at (row, column).
template <class Tile, int kM, int kN>
AG_DEVICE void stage(const Sums<kM, kN>& sums, Tile& tile, int row, int column) {
  AG_UNROLL
  for (int n = 0; n < kN; ++n) {
    uint32_t* first = &tile.word(row + lane_row(), column + 8 * n + lane_column());
    AG_UNROLL
    for (int r = 0; r < 2 * kM; ++r) {
      const float* pair = sums[r / 2][n] + r % 2 * 2;
      uint32_t* to = first + r * 8 * 32;
      if constexpr (Tile::kType == DType::f32) {
        to[0] = __float_as_uint(pair[0]);
        to[1] = __float_as_uint(pair[1]);
      } else {
        *to = ptx::pack<Tile::kType>(pair[0], pair[1]);
      }
    }
  }
}

struct alignas(8) FloatPair {
  float first;
  float second;
};

/// Writes a warp's result to the rows `row_at(0)`, `row_at(1)` and so on, where they exist.
template <int kM, int kN, class RowAt>
AG_DEVICE void store_floats(const Sums<kM, kN>& sums, const RowAt& row_at, int32_t columns) {
  AG_UNROLL
  for (int r = 0; r < 2 * kM; ++r) {
    const Row<float> row = row_at(8 * r + lane_row());
    if (!row.exists) continue;
    AG_UNROLL
    for (int n = 0; n < kN; ++n) {
      const float* pair = sums[r / 2][n] + r % 2 * 2;
      const int column = 8 * n + lane_column();
      if (column < columns) *reinterpret_cast<FloatPair*>(row.data + column) = {pair[0], pair[1]};
    }
  }
}

}  // namespace attention_grid::cuda::sm80
