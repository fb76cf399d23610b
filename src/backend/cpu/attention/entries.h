// Where a score tile lies in a tensor that has an entry for each pair.
#pragma once

#include "backend/cpu/attention/logits.h"

namespace attention_grid::cpu::AG_TARGET {

AG_INLINE Rows entries(const ScoreTile& m, const Strided& tensor, int64_t* offsets, int rows) {
  m.panel.offsets(tensor, offsets);
  const int32_t* columns = m.keys.row + m.first();
  if (m.keys.consecutive) return {tensor, offsets, rows, m.count(), columns[0]};
  return {tensor, offsets, rows, m.count(), 0, columns};
}

}  // namespace attention_grid::cpu::AG_TARGET
