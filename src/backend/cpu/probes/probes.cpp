#include "problem/probes.h"

#include "backend/backend.h"
#include "backend/cpu/tile/product.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

double read_probe(const void* data, int64_t count) {
  // Several streams keep more cache lines in flight than one does.
  constexpr int kStreams = 4;
  const auto* values = static_cast<const Real*>(data);
  const int64_t length = count / (int64_t{kStreams} * kLanes) * kLanes;
  Vec sums[kStreams] = {};
  for (int64_t i = 0; i < length; i += kLanes) {
#pragma GCC unroll 4
    for (int s = 0; s < kStreams; ++s) sums[s] += load(values + s * length + i);
  }
  double total = 0;
  for (const Vec sum : sums) {
    for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
  }
  for (int64_t i = kStreams * length; i < count; ++i) total += values[i];
  return total;
}

}  // namespace

template <>
ProbeKernels kernels() {
  return {multiply_add_probe, read_probe};
}

}  // namespace attention_grid::cpu::AG_TARGET
