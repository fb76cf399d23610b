// The patterns that have plans of their own form, and top_keys.
#include <gtest/gtest.h>

#include <algorithm>

#include "attention_grid/top_keys.h"
#include "support/compare.h"

namespace attention_grid::test {
namespace {

constexpr const char* kOptions[] = {"",
                                    "causal nan",
                                    "top_left causal strided",
                                    "kv_lengths sinks nan",
                                    "mask dropout",
                                    "bias alibi",
                                    "relative_bias softcap lse_gradient"};

class OwnForms : public testing::TestWithParam<const char*> {};

TEST_P(OwnForms, MatchTheReference) {
  std::uint64_t seed = 100 * std::string(GetParam()).size();
  for (const char* options : kOptions) {
    Case c = random_case(++seed);
    Random random(seed);
    c.batch = random.between(1, 2);
    c.kv_heads = 1;
    c.heads = random.pick({1, 2, 5});
    c.keys = random.pick({240, 520});
    c.queries = random.pick({1, 9, 70, 240 / c.heads});
    c.width = c.value_width = random.pick({8, 19});
    c.options = options;
    c.pattern = GetParam();
    EXPECT_TRUE(matches_reference(c));
  }
}

INSTANTIATE_TEST_SUITE_P(Of, OwnForms,
                         testing::Values("selected", "selected documents &", "window selected |",
                                         "neighborhood", "neighborhood padding &",
                                         "neighborhood global |"));

// Small integers make every score exact, and many equal.
TEST(TopKeys, EqualsAStableSort) {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const int queries = random.pick({1, 5});
    const int keys = random.pick({3, 70, 700});
    const int heads = random.pick({1, keys < 100 ? 30 : 3});
    const int top_k = random.pick({1, 9, 300});
    const DType dtype = random.pick({DType::f32, DType::bf16, DType::f16});
    const auto small = [&](const Index&) { return random.between(-2, 2); };
    const Tensor q = Tensor(dtype, {2, heads, queries, 5}, Layout::heads_inside).fill(small);
    const Tensor k = Tensor(dtype, {2, keys, 5}).fill(small);
    const Tensor weights = Tensor(DType::f32, {2, heads, queries}).fill(small);
    const Tensor mask =
        Tensor(DType::boolean, {2, keys}).fill([&](const Index&) { return random.chance(0.8); });
    const bool causal = seed % 2 == 0;
    const double scale = seed % 3 == 0 ? -0.5 : 2;

    std::vector<double> expected;
    for (int row = 0; row < 2 * queries; ++row) {
      const int b = row / queries;
      const int i = row % queries;
      std::vector<double> scores(keys);
      std::vector<int> order;
      for (int j = 0; j < keys; ++j) {
        if (mask.get({0, 0, b, j}) != 0 && (!causal || j <= i + keys - queries)) order.push_back(j);
        for (int h = 0; h < heads; ++h) {
          double product = 0;
          for (int d = 0; d < 5; ++d) product += q.get({b, h, i, d}) * k.get({0, b, j, d});
          scores[j] += weights.get({0, b, h, i}) * std::max(scale * product, 0.0);
        }
      }
      std::ranges::stable_sort(order, [&](int x, int y) { return scores[x] > scores[y]; });
      order.resize(std::min<std::size_t>(order.size(), top_k));
      std::ranges::sort(order);
      order.resize(top_k, -1);
      expected.insert(expected.end(), order.begin(), order.end());
    }
    for_each_kernel_set([&] {
      const Tensor indices =
          Tensor(DType::i32, {2, queries, top_k}, Layout::transposed).fill([](const Index&) {
            return -7;
          });
      top_keys({q, k, weights, mask, causal, scale}, indices, test_context());
      synchronize();
      EXPECT_EQ(indices.values(), expected) << "seed " << seed;
    });
  }
}

}  // namespace
}  // namespace attention_grid::test
