// The engines take keys and values that are stored in another dtype than they compute in.
#include <gtest/gtest.h>

#include <cmath>

#include "backend/backend.h"
#include "ops/passes.h"
#include "ops/validate.h"
#include "support/device.h"
#include "support/tensor.h"

namespace attention_grid::test {
namespace {

// Multiples of 1/16 within [-2, 2], which every dtype holds exactly.
Tensor exact_values(DType dtype, const Shape& shape, int seed) {
  return Tensor(dtype, shape).fill([seed](const Index& at) {
    return std::round(32 * std::sin(seed + 3.1 * at[1] + 1.7 * at[2] * (at[3] + 1))) / 16;
  });
}

std::vector<double> attend(DType compute, DType stored, int64_t queries) {
  const Shape keys = {1, 2, 200, 40};
  const Tensor q = exact_values(compute, {1, 4, queries, 40}, 1);
  const Tensor k = exact_values(stored, keys, 2);
  const Tensor v = exact_values(stored, keys, 3);
  const Tensor out(compute, q.shape());
  AttentionInputs inputs;
  inputs.q = q;
  inputs.k = k;
  inputs.v = v;
  inputs.causal = true;
  // The public interface refuses the mixture, so the checks see k and v under the dtype of q.
  const Tensor stand_in(compute, keys);
  AttentionInputs checked = inputs;
  checked.k = checked.v = stand_in;
  const Checker check("attend", test_device());
  Problem problem = validate(checked, {out, {}, {}}, check);
  problem.kv.k.data = inputs.k.data;
  problem.kv.v.data = inputs.v.data;
  problem.kv.k.dtype = problem.kv.v.dtype = stored;
  Call call = Backend::begin(test_context(), test_device());
  run_passes(problem, Planner(checked, score_extents(problem), check), call);
  synchronize();
  return out.values();
}

TEST(KvSource, TheStoredDTypeDoesNotChangeTheResult) {
  for (const DType compute : {DType::f32, DType::bf16}) {
    for (const int64_t queries : {1, 70}) {
      const std::vector<double> expected = attend(compute, compute, queries);
      for (const DType stored : {DType::f32, DType::bf16, DType::f16}) {
        const std::vector<double> actual = attend(compute, stored, queries);
        for (std::size_t i = 0; i < expected.size(); ++i) {
          // Sums may take another order, which can move a bf16 result by its last place.
          ASSERT_NEAR(actual[i], expected[i], compute == DType::f32 ? 1e-5 : 0x1p-7) << i;
        }
      }
    }
  }
}

}  // namespace
}  // namespace attention_grid::test
