// The CUDA back end. In a build without CUDA each function throws and says how to rebuild.
#pragma once

#include <cstddef>

#include "core/call.h"
#include "problem/attention/problem.h"

namespace attention_grid::cuda {

/// Scratch memory from the stream's pool, for callers that bring no allocator.
void* allocate(std::size_t bytes, Device device, void* stream);
void release(void* block, Device device, void* stream) noexcept;

void attention(const Problem& problem, Call& call);
void attention_backward(const Problem& problem, const Gradients& gradients, Call& call);

/// Whether attention() would read k and v through the plan's key map alone, so that the map may
/// name rows past `plan.keys`.
bool follows_key_map(const Problem& problem);

/// What a row's top in `stats` is multiplied by to give a natural logit.
double stats_unit(const Problem& problem);

}  // namespace attention_grid::cuda
