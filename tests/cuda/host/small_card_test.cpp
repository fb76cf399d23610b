// The kernels that stand in where a block has only 99 KB of shared memory, as on compute
// capabilities 8.6 and 8.9.
#include <gtest/gtest.h>

#include <tuple>

#include "emulated_device.h"
#include "support/compare.h"

namespace attention_grid::test {
namespace {

class SmallCard : public testing::TestWithParam<std::tuple<DType, int>> {
 protected:
  void SetUp() override { cuda::host::emulated_limits = {86, 1, 99 * 1024}; }
  void TearDown() override { cuda::host::emulated_limits = usual_; }

 private:
  cuda::DeviceLimits usual_ = cuda::host::emulated_limits;
};

TEST_P(SmallCard, ServesEveryWidth) {
  const auto [dtype, width] = GetParam();
  EXPECT_TRUE(matches_reference(Case{.dtype = dtype,
                                     .batch = 1,
                                     .heads = 3,
                                     .kv_heads = 1,
                                     .keys = 50,
                                     .width = width,
                                     .value_width = width}));
}

INSTANTIATE_TEST_SUITE_P(Cuda, SmallCard,
                         testing::Combine(testing::Values(DType::bf16, DType::f32),
                                          testing::Values(64, 128, 256)));

}  // namespace
}  // namespace attention_grid::test
