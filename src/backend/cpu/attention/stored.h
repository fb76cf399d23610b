// Loads the keys and values of a block into tiles, however they are stored.
#pragma once

#include "backend/cpu/tile/rows.h"
#include "problem/attention/problem.h"
#include "problem/quantize/format.h"

namespace attention_grid::cpu::AG_TARGET {

/// The elements of a row of k and of v in memory.
AG_INLINE int stored_key_width(const Problem& p) {
  return p.kv.dtype() == DType::i8 ? Int8Format::of_keys(p.head_dim).bytes() : p.head_dim;
}

AG_INLINE int stored_value_width(const Problem& p) {
  return p.kv.dtype() == DType::i8 ? Int8Format::of_values(p.value_dim).bytes() : p.value_dim;
}

/// Whether v is a view of the first columns of k, as in latent attention.
AG_INLINE bool values_lie_in_keys(const Problem& p) {
  const Strided& k = p.kv.k;
  const Strided& v = p.kv.v;
  return k.data == v.data && k.batch == v.batch && k.head == v.head && k.row == v.row &&
         k.column == v.column && p.value_dim <= p.head_dim && k.dtype != DType::i8;
}

/// load_rows() for rows that may be int8, whose `width` counts channels.
bool load_keys(const Rows& rows, Tile to);
bool load_values(const Rows& rows, Tile to);

}  // namespace attention_grid::cpu::AG_TARGET
