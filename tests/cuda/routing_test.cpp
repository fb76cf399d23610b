// Routing by a block of threads against routing by one, on rows that give each thread several
// tokens.
#include "attention_grid/routing.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <tuple>

#include "support/compare.h"
#include "support/device.h"

namespace attention_grid::test {
namespace {

constexpr int kLength = 1100;

/// k, the length of a run, and whether many scores tie.
class CudaRouting : public testing::TestWithParam<std::tuple<int, int, bool>> {};

TEST_P(CudaRouting, EqualsTheCpus) {
  const auto [k, run, ties] = GetParam();
  std::mt19937 bits(k + run);
  const auto draw = [&, rounds = ties](const Index& /*index*/) {
    const double value = std::normal_distribution<>(0, 2)(bits);
    return rounds ? std::round(value) : value;
  };
  const Shape tokens{2, kLength};
  const Shape ranks{2, run == 0 ? 1 : (kLength + 2 * run - 2) / run, k + 3};
  const Tensor scores = Tensor(DType::f32, tokens).fill(draw);
  const Tensor upstream = Tensor(DType::f32, ranks).fill(draw);
  const Tensor mask = Tensor(DType::boolean, tokens).fill([&](const Index& i) {
    return i[3] >= 300 * i[2] && bits() % 8 != 0;
  });

  const auto results_on = [&, k = k, run = run](Device device, const Context& context) {
    const auto on = [&](View view) { return view.device = device, view; };
    std::vector<Tensor> results = {{DType::f32, ranks},
                                   {DType::i64, ranks},
                                   {DType::i64, tokens},
                                   {DType::f32, tokens},
                                   {DType::f32, tokens}};
    const Router router{{on(scores), on(mask), k * 1.0}, k + 3, run, kLength};
    route(router, {on(results[0]), on(results[1]), on(results[2])}, context);
    route_backward(router, on(upstream), on(results[3]), context);
    soft_top_k(router.weighing, on(results[4]), context);
    synchronize();
    return results;
  };
  const std::vector<Tensor> expected = results_on({}, {});
  const std::vector<Tensor> results = results_on(test_device(), test_context());
  for (std::size_t i = 0; i < results.size(); ++i) {
    EXPECT_TRUE(holds(results[i], expected[i].values())) << "result " << i;
  }
}

INSTANTIATE_TEST_SUITE_P(Cuda, CudaRouting,
                         testing::Combine(testing::Values(1, 600), testing::Values(0, 290),
                                          testing::Bool()));

}  // namespace
}  // namespace attention_grid::test
