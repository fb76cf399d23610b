// Takes each compiled kernel through each of its paths, which the shared suite reaches by chance.
#include <cmath>

#include "one_kernel.h"

namespace attention_grid::test {
namespace {

class Kernels : public OneKernel {};

TEST_P(Kernels, FullAndPartialTiles) {
  EXPECT_TRUE(matches_reference(sized(1, 130, 260, "causal")));
}

TEST_P(Kernels, GatheredRows) {
  EXPECT_TRUE(matches_reference(sized(2, 130, 130, "nan", "buckets")));
}

TEST_P(Kernels, EveryModifier) {
  EXPECT_TRUE(matches_reference(
      sized(1, 70, 130, "nan softcap bias relative_bias alibi sinks dropout lse_gradient")));
}

TEST_P(Kernels, SplitKeysAndFoldedHeads) {
  EXPECT_TRUE(matches_reference(sized(3, 2, 400, "nan sinks causal", "padding")));
}

TEST_P(Kernels, NanInQueriesThatSeeNothingHasNoEffect) {
  const Instance instance(sized(1, 70, 30, "causal"));
  for_each_kernel_set([&] {
    const Results clean = instance.train();
    for (const std::int64_t row : {0, 39}) instance.q.set({0, 0, row, 1}, NAN);
    const Results dirty = instance.train();
    for (const auto result : {&Results::out, &Results::q, &Results::k, &Results::v}) {
      EXPECT_EQ((dirty.*result).values(), (clean.*result).values());
    }
  });
}

TEST_P(Kernels, DeterministicGradientsRepeatAndAreRight) {
  const bool modified = std::get<DType>(GetParam()) != DType::bf16;
  const Instance instance(sized(1, 66, 260, modified ? "bias relative_bias sinks" : ""));
  deterministic_calls = true;
  EXPECT_TRUE(matches_reference(instance));
  for_each_kernel_set([&] {
    const Results first = instance.train();
    const Results second = instance.train();
    for (const auto result : {&Results::q, &Results::k, &Results::v, &Results::bias,
                              &Results::relative_bias, &Results::sinks}) {
      EXPECT_EQ((first.*result).values(), (second.*result).values());
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Cuda, Kernels,
                         testing::Combine(testing::Values(DType::bf16, DType::f16, DType::f32),
                                          testing::Values(64, 128, 256)));

}  // namespace
}  // namespace attention_grid::test
