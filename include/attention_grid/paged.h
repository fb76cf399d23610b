// Attention over a cache that is kept in pages. Bad arguments throw std::invalid_argument before
// anything is written.
#pragma once

#include "attention_grid/attention.h"

namespace attention_grid {

/// Integers are i32 or i64. On the CPU they are checked. On a device, a write that would miss the
/// pages is dropped, and such a read gets the nearest page.
struct Paging {
  /// [B, M]: key j of sequence b is row j % S of page table[b, j / S]. Entries past a sequence's
  /// length are ignored. Without a table, page b holds all of sequence b.
  View table;

  /// Optional [B, Hkv, n, D] and [B, Hkv, n, Dv]. They are first written into the pages, as the
  /// last n keys and values of each sequence; `kv_lengths` counts them already.
  View new_k;
  View new_v;
  View new_lengths;  ///< Optional [B]: only the last so many of the n rows are tokens.
};

/// attention() in which `inputs.k` and `inputs.v` are P pages of S tokens, [P, Hkv, S, D], and
/// Nk = M * S. It has no gradient.
///
/// The pages and the new tokens may be the i8 rows of quantize_kv().
///
/// The CPU reads the pages where they lie. CUDA does so when it decodes from floats in rows that
/// are aligned to 16 bytes, without a bias, ALiBi or several branches, and otherwise gathers them.
void paged_attention(const AttentionInputs& inputs, const Paging& paging,
                     const AttentionOutputs& outputs, const Context& context = {});

}  // namespace attention_grid
