// A pattern written out pair by pair, straight from its definition.
#pragma once

#include "core/chunk.h"
#include "plan/spec.h"

namespace attention_grid {

/// One call takes one query and kCell keys. A boolean target says whether some branch holds a pair,
/// and an f32 or f64 target how many do.
struct WriteDense {
  Plan band;
  MaskProgram branch;
  Strided target;
  Extents extents;
  bool is_first_branch;

  AG_INLINE void operator()(int64_t row, int64_t key_cell) const {
    const RowIndex at(extents, row);
    const Query query = query_in_row(band, at.b, at.h, static_cast<int32_t>(at.i));
    const Span keys = piece_of(key_cell, kCell, band.keys);
    uint64_t bits = span_bits(band.row_spans(at.b, at.h, query.row).near, keys);
    if (bits != 0) bits &= branch.bits(query, keys);
    for (int32_t key = keys.begin; key < keys.end; ++key, bits >>= 1) {
      const int64_t offset = at.in(target, key);
      const auto held = static_cast<uint8_t>(bits & 1);
      if (target.dtype == DType::boolean) {
        uint8_t& flag = static_cast<uint8_t*>(target.data)[offset];
        flag = is_first_branch ? held : flag | held;
      } else {
        store_real<double>(target, offset,
                           held + (is_first_branch ? 0 : load_real<double>(target, offset)));
      }
    }
  }
};

}  // namespace attention_grid
