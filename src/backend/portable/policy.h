// Each source of this folder is compiled for every back end, into that back end's namespace,
// AG_BACKEND. There `Policy` supplies the primitives of core/policy.h.
#pragma once

#include "backend/backend.h"
#include "core/chunk.h"

#ifdef AG_ON_CUDA
#include "backend/cuda/policy.h"
#define AG_BACKEND cuda
#else
#include "backend/cpu/policy.h"
#define AG_BACKEND cpu
#endif

namespace attention_grid::AG_BACKEND {

/// Runs `Body<RowChunk>{fields...}` on each chunk of each row of a tensor of a floating dtype.
template <template <class RowChunk> class Body, class... Fields>
void for_each_chunk(DType dtype, Extents extents, double cost, Call& call,
                    const Fields&... fields) {
  with_dtype(dtype, [&]<DType kDType>() {
    using RowChunk = Chunk<kDType, Policy::kOnHost>;
    Policy(call).for_each(extents.row_count(), RowChunk::per_row(extents), cost,
                          Body<RowChunk>{fields...});
  });
}

}  // namespace attention_grid::AG_BACKEND
