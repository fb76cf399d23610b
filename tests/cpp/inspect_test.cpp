// to_dense, density and attention_weights.
#include <gtest/gtest.h>

#include <algorithm>

#include "support/compare.h"
#include "support/reference.h"

namespace attention_grid::test {
namespace {

TEST(Inspect, DenseFormAndDensityFollowTheDefinition) {
  for (std::uint64_t seed = 0; seed < 120; ++seed) {
    Random random(seed);
    Case c{.seed = seed, .keys = random.between(1, 140), .width = 0, .value_width = 0};
    c.queries = random.pick({c.keys, random.between(1, 140)});
    c.pattern = seed == 0 ? "" : random_formula(random.between(1, 4), random);
    SCOPED_TRACE(testing::Message() << c);
    const Instance instance(c);
    const Shape shape = {c.batch, c.heads, c.queries, c.keys};
    std::vector<double> expected =
        Tensor(DType::f32, shape)
            .fill([&](const Index& i) {
              return instance.count(static_cast<int>(i[0]), static_cast<int>(i[1]),
                                    static_cast<int>(i[2]), static_cast<int>(i[3]));
            })
            .values();
    const Tensor counts(DType::f32, shape);
    const Tensor visible(DType::boolean, shape, Layout::transposed);
    to_dense(instance.visibility.pattern, counts, test_context());
    to_dense(instance.visibility.pattern, visible, test_context());
    synchronize();
    EXPECT_TRUE(holds(counts, expected, 0));
    for (double& count : expected) count = std::min(count, 1.0);
    EXPECT_TRUE(holds(visible, expected, 0));

    if (test_device().kind != DeviceKind::cpu) continue;
    EXPECT_DOUBLE_EQ(density(instance.visibility.pattern, c.queries, c.keys, c.batch, c.heads),
                     static_cast<double>(std::ranges::count(expected, 1)) /
                         static_cast<double>(expected.size()));
  }
}

TEST(Inspect, DensityOfAMillionTokens) {
  EXPECT_DOUBLE_EQ(density(patterns::dilated(1000, 2), 1'000'000, 1'000'000), 0.00025);
}

// With V the identity, the reference's output is the matrix of probabilities.
TEST(Inspect, WeightsAreTheProbabilities) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    Random random(seed);
    Case c = random_case(seed);
    c.queries = random.between(1, 40);
    c.keys = c.value_width = random.between(1, 80);
    c.options = random.pick({"causal strided", "mask scale softcap", "bias relative_bias top_left",
                             "alibi sinks kv_lengths", "nan mask"});
    c.pattern = random.pick({"", "window global |", "branches", "buckets"});
    const Instance instance(c);
    instance.v.fill([](const Index& i) { return i[2] == i[3]; });
    const DType dtype = accumulator_dtype(c.dtype);
    const Tensor weights(dtype, {c.batch, c.heads, c.queries, c.keys});
    attention_weights(instance.inputs(), weights, test_context());
    synchronize();
    EXPECT_TRUE(holds(weights, compute_reference(instance).out.values, 50 * unit_roundoff(dtype)))
        << c;
  }
}

}  // namespace
}  // namespace attention_grid::test
