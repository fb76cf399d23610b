// Where a score tile lies in a tensor that has an entry for each pair.
#pragma once

#include "backend/cpu/attention/logits.h"

namespace attention_grid::cpu::AG_TARGET {

AG_INLINE Rows entries(const ScoreTile& score_tile, const Strided& tensor, int64_t* offsets,
                       int rows) {
  score_tile.panel.offsets(tensor, offsets);
  const int32_t* columns = score_tile.keys.row + score_tile.first();
  if (score_tile.keys.consecutive) return {tensor, offsets, rows, score_tile.count(), columns[0]};
  return {tensor, offsets, rows, score_tile.count(), 0, columns};
}

}  // namespace attention_grid::cpu::AG_TARGET
