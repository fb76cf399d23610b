// Matrix products of one warp, with the result in registers.
#pragma once

#include "cuda/ptx/mma.h"
#include "cuda/ptx/warp.h"
#include "cuda/sm80/shared_tile.h"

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

  AG_DEVICE SharedFactor(Tile& tile, int first) : tile_(tile), first_(first) {
    if constexpr (kType != DType::f32) {
      const int matrix = ptx::lane() / 8;
      const int outer = first + 8 * outer_half(matrix);
      const int depth = 8 * depth_half(matrix);
      const int row = ptx::lane() % 8;
      address_ = ptx::shared_address(kRuns == Depth::along ? &tile.piece(outer + row, depth)
                                                           : &tile.piece(depth + row, outer));
    }
  }

  /// Loads 16 outer indices from `outer` on by one instruction's depth from `depth` on.
  AG_DEVICE void load(uint32_t (&fragment)[4], int outer, int depth) const {
    if constexpr (kType == DType::f32) {
      // A sum may take its terms in any order. With depths 2t and 2t + 1 in lane 4g + t, a result
      // serves as a left factor without moving between lanes.
      AG_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int o = first_ + outer + lane_row() + 8 * outer_half(i);
        const int d = depth + lane_column() + depth_half(i);
        fragment[i] = kRuns == Depth::along ? tile_.word(o, d) : tile_.word(d, o);
      }
    } else {
      const uint32_t row = kRuns == Depth::along ? outer : depth;
      const uint32_t piece = (kRuns == Depth::along ? depth : outer) / Tile::kPiece;
      ptx::load_matrices<kRuns == Depth::down>(
          fragment, (address_ ^ piece % 8 * 16) + (piece / 8 * Tile::kRows + row) * 128);
    }
  }

 private:
  AG_DEVICE static int outer_half(int i) { return kSide == Side::left ? i % 2 : i / 2; }
  AG_DEVICE static int depth_half(int i) { return kSide == Side::left ? i / 2 : i % 2; }

  Tile& tile_;
  int first_;
  uint32_t address_ = 0;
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
