// Worked examples of what attention kernels tend to get wrong.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <utility>

#include "support/compare.h"

namespace attention_grid::test {
namespace {

double zero(const Index& /*index*/) { return 0; }
double one(const Index& /*index*/) { return 1; }

// With q = k = 0 and v[j] = j, an output is the mean index of the keys that its row sees.
Instance ramp(int queries, int keys, const std::string& options = "", int width = 8) {
  Instance instance({.batch = 1,
                     .heads = 1,
                     .kv_heads = 1,
                     .queries = queries,
                     .keys = keys,
                     .width = width,
                     .value_width = 1,
                     .options = options});
  instance.q.fill(zero);
  instance.k.fill(zero);
  instance.v.fill([](const Index& i) { return i[2]; });
  instance.out_gradient.fill(one);
  return instance;
}

void expect_output(const Instance& instance, const std::vector<double>& expected) {
  for_each_kernel_set([&] {
    EXPECT_TRUE(holds(instance.infer().out, expected));
    EXPECT_TRUE(holds(instance.train().out, expected));
  });
}

TEST(NothingVisible, GivesZeroAndNoGradient) {
  Instance instance = ramp(2, 4);
  instance.mask = Tensor(DType::boolean, {2, 4}, {0, 0, 0, 0, 1, 1, 1, 1});
  expect_output(instance, {0, 1.5});
  for_each_kernel_set([&] {
    const Results results = instance.train();
    EXPECT_TRUE(holds(results.lse, {-INFINITY, std::log(4)}));
    EXPECT_TRUE(holds(results.v, {0.25, 0.25, 0.25, 0.25}));
  });
}

TEST(NothingVisible, InTheFirstTilesOfARow) {
  Instance instance = ramp(640, 640);
  instance.mask = Tensor(DType::boolean, {640, 640}).fill([](const Index& i) {
    return i[2] - 10 < i[3] && i[3] <= i[2];
  });
  for_each_kernel_set([&] { EXPECT_NEAR(instance.infer().out.get({0, 0, 639, 0}), 634.5, 1e-3); });
}

TEST(NothingVisible, PastTheLastPackedSequence) {
  Instance instance = ramp(8, 8);
  const Tensor offsets(DType::i32, {3}, {0, 3, 6});
  instance.visibility.pattern = patterns::packed(offsets);
  expect_output(instance, {1, 1, 1, 4, 4, 4, 0, 0});
}

TEST(ExtremeButFinite, ABiasIsNotAMask) {
  const std::vector<int64_t> segments = {2, 4};
  const std::vector<int64_t> rates = {1, 1};
  for (const double bias : {double{std::numeric_limits<float>::lowest()}, -1e9}) {
    Instance instance = ramp(1, 4);
    instance.bias = Tensor(DType::f32, {4}, {bias, bias, bias, bias});
    expect_output(instance, {1.5});
    for_each_kernel_set([&] { EXPECT_TRUE(holds(instance.train().v, {0.25, 0.25, 0.25, 0.25})); });

    // Keys 2 and 3 count twice, which merging by a single log-sum-exp would lose.
    instance.visibility.pattern = patterns::dilated(segments, rates);
    expect_output(instance, {11.0 / 6});
    for_each_kernel_set([&] {
      EXPECT_TRUE(holds(instance.train().v, {1.0 / 6, 1.0 / 6, 2.0 / 6, 2.0 / 6}));
    });
  }
}

TEST(ExtremeButFinite, HugeNegativeProducts) {
  const Instance instance = ramp(1, 4);
  instance.q.fill([](const Index&) { return 200; });
  instance.k.fill([](const Index&) { return -200; });
  expect_output(instance, {1.5});
}

TEST(ExtremeButFinite, AScaleThatIsNotPositive) {
  for (const double scale : {0.0, -1.0}) {
    Instance instance = ramp(4, 4, "causal");
    instance.settings.scale = scale;
    expect_output(instance, {0, 0.5, 1, 1.5});
  }
}

TEST(Nan, InOneQuerySpoilsThatRowOnly) {
  const Instance instance = ramp(3, 4);
  instance.q.set({0, 0, 1, 2}, NAN);
  expect_output(instance, {1.5, NAN, 1.5});

  Instance branched = instance;
  branched.visibility.pattern =
      patterns::dilated(std::vector<int64_t>{4, 4}, std::vector<int64_t>{1, 1});
  expect_output(branched, {1.5, NAN, 1.5});
}

TEST(RightKeys, ForFewerQueriesThanKeys) {
  expect_output(ramp(2, 5, "causal"), {1.5, 2});
  expect_output(ramp(2, 5, "causal top_left"), {0, 0.5});
}

TEST(RightKeys, ForAWindow) {
  Instance instance = ramp(8, 8);
  instance.visibility.pattern = patterns::window(3);
  expect_output(instance, {0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5});
  instance.visibility.pattern = patterns::window(INT64_MAX, INT64_MIN);
  expect_output(instance, std::vector<double>(8, 0));
  instance.visibility.pattern = patterns::window(0) | Pattern();
  expect_output(instance, std::vector<double>(8, 3.5));
}

TEST(RightKeys, ForASegmentThatDividesNothing) {
  Instance instance = ramp(13, 13);
  instance.visibility.pattern = patterns::dilated(4, 2);
  expect_output(instance, {1, 0, 1, 0, 5, 0, 5, 0, 9, 0, 9, 0, 12});
}

TEST(Empty, EachAxisInTurn) {
  for (int Case::*size : {&Case::batch, &Case::heads, &Case::queries, &Case::keys, &Case::width,
                          &Case::value_width}) {
    for (const char* pattern : {"", "padding", "window global |", "branches", "blocks"}) {
      Case c{.queries = 20, .keys = 20, .pattern = pattern};
      c.options = *pattern == 0 ? "causal" : "bias relative_bias sinks kv_lengths lse_gradient";
      c.*size = 0;
      EXPECT_TRUE(matches_reference(c));
    }
  }
}

TEST(Limits, BatchesAndHeadsPastAGridDimension) {
  Case c{.queries = 1, .keys = 2, .width = 1, .value_width = 1, .pattern = "keep"};
  c.heads = c.kv_heads = 1;
  c.batch = 65'536;
  EXPECT_TRUE(matches_reference(c));
  c.heads = c.kv_heads = std::exchange(c.batch, 1);
  EXPECT_TRUE(matches_reference(c));
}

// With V the identity, the output is the matrix of kept probabilities.
TEST(Dropout, BackwardUsesTheForwardMask) {
  constexpr int kLength = 96;
  Instance instance({.batch = 1,
                     .heads = 1,
                     .kv_heads = 1,
                     .queries = kLength,
                     .keys = kLength,
                     .value_width = kLength,
                     .options = "causal dropout"});
  instance.settings.dropout = 0.2;
  instance.v.fill([](const Index& i) { return i[2] == i[3]; });
  const std::vector<double> dout = instance.out_gradient.values();
  for_each_kernel_set([&] {
    const Results results = instance.train();
    const std::vector<double> out = results.out.values();
    std::vector<double> dv(out.size());
    double dropped = 0;
    for (int i = 0; i < kLength; ++i) {
      for (int j = 0; j <= i; ++j) {
        dropped += out[i * kLength + j] == 0 ? 1 : 0;
        for (int d = 0; d < kLength; ++d) {
          dv[j * kLength + d] += out[i * kLength + j] * dout[i * kLength + d];
        }
      }
    }
    EXPECT_TRUE(holds(results.v, dv));
    EXPECT_NEAR(dropped / (0.5 * kLength * (kLength + 1)), 0.2, 0.02);
  });
}

TEST(Dropout, OfEverythingGivesZero) {
  Instance instance = ramp(3, 4, "dropout");
  instance.settings.dropout = 1;
  expect_output(instance, {0, 0, 0});
}

}  // namespace
}  // namespace attention_grid::test
