// Loads of rows from global memory into a tile.
#pragma once

#include "backend/cuda/common/pack.h"
#include "backend/cuda/sm90/pipeline.h"
#include "backend/cuda/sm90/tile.h"
#include "core/call.h"
#include "problem/attention/problem.h"

namespace attention_grid::cuda::sm90 {

/// An input with aligned rows, and its description for TMA.
struct Source {
  ptx::TensorMap map;
  Strided tensor;
  int32_t width;
};

/// For boxes of `rows` rows by 64 columns of 16-bit elements, stored as a panel of a SharedTile.
/// A map has no strides of 0, so an axis with one gets size 1, and must be read at index 0.
ptx::TensorMap make_tensor_map(const Strided& x, Extents extents, int rows);

/// For tiles of `tile_rows` rows. Copies `x` first if its rows are not aligned.
inline Source make_source(const Strided& x, Extents extents, int tile_rows, Call& call) {
  const Strided aligned = with_aligned_rows(x, extents, x.dtype, call);
  return {make_tensor_map(aligned, extents, tile_rows / kProducerWarps), aligned,
          static_cast<int32_t>(extents.columns)};
}

/// The place in a tile of `kRows` rows that this producer thread speaks for. Each warp has a
/// quarter of the tile; where that is under 32 rows, its upper lanes repeat the lower.
template <int kRows>
AG_DEVICE int own_place() {
  constexpr int kShare = kRows / kProducerWarps;
  const int thread = ptx::fresh_thread();
  return (thread >> 5) * kShare + (thread & (kShare - 1));
}

/// Starts to load a producer warp's quarter of a tile, for `full` to wait for. Each lane names the
/// row for its own_place(), or a negative one for zeros. Consecutive rows in memory go by TMA. All
/// others are gathered with cp.async, so a permuted sequence needs no copy, and a row that nobody
/// sees, which may hold NaN, is never read.
template <int kRows, int kColumns>
AG_DEVICE void start_rows(SharedTile<kRows, kColumns>& tile, const Source& source, int32_t b,
                          int32_t h, int32_t row, ptx::Barrier& full) {
  constexpr int kShare = kRows / kProducerWarps;
  const int lane = ptx::fresh_thread() & 31;
  const int first_place = warp_index() * kShare;
  const int32_t first = uniform(row);
  const Strided& x = source.tensor;
  if (x.row != 0 && ptx::ballot(first < 0 || row != first + lane % kShare) == 0) {
    if (ptx::elect_one()) {
      full.expect(kShare * kColumns * 2);
      AG_UNROLL
      for (int column = 0; column < kColumns; column += kPanel) {
        ptx::load_box(tile.address(first_place, column), source.map, column, first,
                      x.head == 0 ? 0 : h, x.batch == 0 ? 0 : b, full);
      }
    }
  } else {
    const int chunk = lane % 8;
    const uint16_t* head = x.at<const uint16_t>(b, h) + 8 * chunk;
    AG_NO_UNROLL
    for (int place = lane / 8; place < kShare; place += 4) {
      const int32_t from = ptx::from_lane(row, place);
      const uint16_t* start = head + greater(from, 0) * x.row;
      const uint32_t to = tile.chunk_address(first_place + place, chunk);
      AG_UNROLL
      for (int column = 0; column < kColumns; column += kPanel) {
        ptx::copy_async(to + column / kPanel * kRows * kPanelRowBytes, start + column,
                        from >= 0 && column + 8 * chunk < source.width);
      }
    }
    full.expect_copies();
  }
}

/// The same, as the warp's last act for this buffer.
template <int kRows, int kColumns>
AG_DEVICE void load_rows(SharedTile<kRows, kColumns>& tile, const Source& source, int32_t b,
                         int32_t h, int32_t row, ptx::Barrier& full) {
  start_rows(tile, source, b, h, row, full);
  arrive_as_warp(full);
}

}  // namespace attention_grid::cuda::sm90
