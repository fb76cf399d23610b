// Takes each Hopper kernel through each of its paths, on so few multiprocessors that a block goes
// from one item to the next.
#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "one_kernel.h"

namespace attention_grid::test {
namespace {

class Hopper : public OneKernel {
 protected:
  static constexpr const char* kMultiprocessors = "ATTENTIONGRID_CUDA_MULTIPROCESSORS";

  Hopper() { setenv(kMultiprocessors, "2", 1); }
  ~Hopper() override { unsetenv(kMultiprocessors); }
};

// More items than any ring has buffers, so that each buffer is loaded by TMA and gathered in turn.
TEST_P(Hopper, OneBlockTakesEveryItem) {
  setenv(kMultiprocessors, "1", 1);
  Case c = sized(3, 136, 136, "causal", "window");
  c.kv_heads = 3;
  EXPECT_TRUE(matches_reference(c));
}

// As after `expand`, and in the gradient of a plain sum.
TEST_P(Hopper, StridesOfZero) {
  Case c = sized(2, 33, 33, "");
  c.batch = c.kv_heads = 2;
  Instance instance(c);
  instance.q = instance.q.expanded(2);
  instance.k = instance.k.expanded(0);
  instance.v = instance.v.expanded(1);
  instance.out_gradient = instance.out_gradient.expanded(0).expanded(1).expanded(2).expanded(3);
  EXPECT_TRUE(matches_reference(instance));
}

TEST_P(Hopper, FullAndPartialTilesInOrder) {
  deterministic_calls = true;
  EXPECT_TRUE(matches_reference(sized(2, 260, 270, "causal")));
}

// Their gradient takes the portable backward kernel, which must understand Hopper's stats.
TEST_P(Hopper, Sinks) { EXPECT_TRUE(matches_reference(sized(1, 70, 70, "causal sinks"))); }

TEST_P(Hopper, GatheredRows) {
  EXPECT_TRUE(matches_reference(sized(3, 150, 150, "nan lse_gradient", "buckets")));
}

TEST_P(Hopper, BitmapsInOrder) {
  deterministic_calls = true;
  EXPECT_TRUE(matches_reference(sized(1, 70, 200, "nan mask")));
}

TEST_P(Hopper, WidthsBelowTheKernelsOwn) {
  Case c = sized(1, 70, 140, "nan", "padding");
  c.width -= 8;
  c.value_width -= 24;
  EXPECT_TRUE(matches_reference(c));
}

TEST_P(Hopper, AGroupOfHeadsInOneItem) {
  EXPECT_TRUE(matches_reference(sized(2, 40, 900, "nan causal kv_lengths", "window")));
}

TEST_P(Hopper, ScoresThatRiseFromTileToTile) {
  const Instance instance(sized(1, 70, 260, ""));
  instance.q.fill([](const Index& i) { return static_cast<double>(i[2]) / 40; });
  instance.k.fill([](const Index& i) { return static_cast<double>(i[2]) / 128 - 1; });
  EXPECT_TRUE(matches_reference(instance));
}

// Each query gives half of its weight to each of the last two keys.
TEST_P(Hopper, HugeScoresAndANanQuery) {
  const Instance instance(sized(1, 70, 130, ""));
  instance.q.fill([](const Index&) { return 49152; });
  instance.k.fill([](const Index& i) { return i[2] < 128 ? -49152 : 49152; });
  instance.v.fill([](const Index& i) { return i[2] < 128 ? 9.0 : static_cast<double>(i[2] % 2); });
  instance.out_gradient.fill([](const Index&) { return 0x1p-10; });
  const int width = instance.c.value_width;
  std::vector<double> out(70 * width, 0.5);
  std::vector<double> dv(130 * width, 0);
  std::fill(dv.begin() + 128 * width, dv.end(), 35 * 0x1p-10);
  for_each_kernel_set([&] {
    const Results results = instance.train();
    EXPECT_TRUE(holds(results.out, out));
    EXPECT_TRUE(holds(results.v, dv));
  });

  instance.q.set({0, 0, 1, 2}, NAN);
  std::fill_n(out.begin() + width, width, NAN);
  for_each_kernel_set([&] { EXPECT_TRUE(holds(instance.infer().out, out)); });
}

// Between them, these reach the code of each width and of each dtype.
INSTANTIATE_TEST_SUITE_P(Hopper, Hopper,
                         testing::Values(std::tuple{DType::bf16, 64}, std::tuple{DType::f16, 64},
                                         std::tuple{DType::bf16, 128},
                                         std::tuple{DType::f16, 256}));

}  // namespace
}  // namespace attention_grid::test
