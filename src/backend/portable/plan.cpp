#include "backend/portable/policy.h"
#include "plan/build.h"
#include "plan/kernels.h"

namespace attention_grid::AG_BACKEND {
namespace {

struct ClampLengths {
  Strided lengths;
  int32_t keys;
  int32_t* result;

  AG_INLINE void operator()(int64_t /*row*/, int64_t b) const {
    result[b] = static_cast<int32_t>(clamped<int64_t>(lengths.integer(b, 0), 0, keys));
  }
};

const int32_t* clamp_lengths(const Strided& lengths, int64_t batch, int32_t keys, Call& call) {
  auto* result = call.allocate<int32_t>(batch);
  Policy(call).for_each(1, batch, 10, ClampLengths{lengths, keys, result});
  return result;
}

void write_dense(const WriteDense& branch, Call& call) {
  Policy(call).for_each(branch.extents.row_count(), ceil_div(branch.band.keys, kCell), 2000,
                        branch);
}

}  // namespace

template <>
PlanKernels kernels() {
  return {clamp_lengths, build_plan<Policy>, write_dense};
}

}  // namespace attention_grid::AG_BACKEND
