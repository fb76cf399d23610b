// The steps of dynamic sparse attention (Pagliardini et al., arXiv 2306.01160), in its layout:
// tokens are [B, N, H, D], and flags, ids and indices [B, N, H]. Integer inputs are i32 or i64, and
// integer results i64. Bad arguments throw std::invalid_argument.
//
// The attention itself needs none of them: attention() sorts and compacts for patterns::buckets and
// patterns::keep.
#pragma once

#include <cstdint>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// The argmax of the first `buckets` entries of [p, -p], the lowest on a tie, for the projections
/// p [B, N, H, ceil(buckets / 2)] of the tokens on random directions.
void lsh_buckets(const View& projections, std::int64_t buckets, const View& ids,
                 const Context& context = {});

/// `index` lists the kept positions in order and then the dropped ones; `counts` is [B, H].
void compaction_index(const View& keep, const View& index, const View& counts,
                      const Context& context = {});

/// A copy of `index` in which the slots from counts[b, h] on hold `pad`.
void pad_index(const View& index, const View& counts, std::int64_t pad, const View& out,
               const Context& context = {});

/// Sorts along N, stably. `index` says where each of the sorted ids came from.
void sort_buckets(const View& ids, const View& sorted_ids, const View& index,
                  const Context& context = {});

/// out[b, m, h] = x[b, index[b, m, h], h], or zeros where the index is negative. Any dtype.
void gather_tokens(const View& x, const View& index, const View& out, const Context& context = {});

/// Overwrites `grad_x`. The rows of a repeated index are added in order.
void gather_tokens_backward(const View& index, const View& grad_out, const View& grad_x,
                            const Context& context = {});

/// Queries and keys on one axis of Nq + Nk slots, in the order of their positions. Causal attention
/// along it is causal in those positions.
struct Timeline {
  View queries;  ///< [B, Nq + Nk, H]: the query in each slot, or -1.
  View keys;     ///< [B, Nq + Nk, H]: the key in each slot, or -1.
  View slots;    ///< [B, Nq, H]: the slot of each query.
};

/// A negative position is padding, and fills no slot. `keys_first` breaks ties.
void merge_positions(const View& q_positions, const View& k_positions, bool keys_first,
                     const Timeline& timeline, const Context& context = {});

}  // namespace attention_grid
