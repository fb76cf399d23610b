// Hierarchical attention and routing. Gradients are checked against differences of the formulas.
#include <algorithm>
#include <bit>
#include <cmath>

#include "attention_grid/hierarchical.h"
#include "attention_grid/routing.h"
#include "support/compare.h"
#include "support/device.h"
#include "support/random.h"

namespace attention_grid::test {
namespace {

using Values = std::vector<double>;

constexpr int kLength = 75;
constexpr int kFirst = 6;  // The tokens before it are padding.
constexpr int kWidth = 3;
constexpr int kBlock = 2;

Tensor draw(const Shape& shape, Random& random) {
  return Tensor(DType::f32, shape).fill([&](const Index&) { return random.normal(); });
}

Tensor padding() {
  return Tensor(DType::boolean, {1, kLength}).fill([](const Index& at) { return at[3] >= kFirst; });
}

/// The gradient of the product of `upstream` with formula(x).
Values differences(Values x, const Values& upstream,
                   const std::function<Values(const Values&)>& formula) {
  constexpr double kStep = 1e-6;
  const Values base = formula(x);
  Values gradient(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    x[i] += kStep;
    const Values moved = formula(x);
    x[i] -= kStep;
    for (std::size_t n = 0; n < base.size(); ++n)
      gradient[i] += upstream[n] * (moved[n] - base[n]) / kStep;
  }
  return gradient;
}

double mean(const Values& x, int token, int level, int column) {
  const int begin = kFirst + (token >> level << level);
  const int end = std::min(begin + (1 << level), kLength);
  double sum = 0;
  for (int row = begin; row < end; ++row) sum += x[row * kWidth + column];
  return sum / (end - begin);
}

Values hierarchical(const Values& q, const Values& k, const Values& v, bool causal) {
  Values out(v.size());
  for (int i = 0; i < kLength - kFirst; ++i) {
    double total = 0;
    for (int j = 0; j < (causal ? i + 1 : kLength - kFirst); ++j) {
      const int level =
          static_cast<int>(std::bit_width(static_cast<unsigned>(i / kBlock ^ j / kBlock) >> 1));
      double logit = 0;
      for (int c = 0; c < kWidth; ++c)
        logit += mean(q, i, causal ? 0 : level, c) * mean(k, j, level, c);
      const double weight = std::exp(logit / 2);
      total += weight;
      for (int c = 0; c < kWidth; ++c)
        out[(kFirst + i) * kWidth + c] += weight * v[(kFirst + j) * kWidth + c];
    }
    for (int c = 0; c < kWidth; ++c) out[(kFirst + i) * kWidth + c] /= total;
  }
  return out;
}

void expect_hierarchical(bool causal) {
  Random random(1);
  const Shape shape{1, 1, kLength, kWidth};
  const Tensor q = draw(shape, random), k = draw(shape, random), v = draw(shape, random);
  const Tensor dout = draw(shape, random), mask = padding();
  const Values qs = q.values(), ks = k.values(), vs = v.values();
  const Values expected[] = {
      hierarchical(qs, ks, vs, causal),
      differences(qs, dout.values(),
                  [&](const Values& x) { return hierarchical(x, ks, vs, causal); }),
      differences(ks, dout.values(),
                  [&](const Values& x) { return hierarchical(qs, x, vs, causal); }),
      differences(vs, dout.values(),
                  [&](const Values& x) { return hierarchical(qs, ks, x, causal); })};
  for_each_kernel_set([&] {
    const Tensor results[] = {
        {DType::f32, shape}, {DType::f32, shape}, {DType::f32, shape}, {DType::f32, shape}};
    const Tensor stats(DType::f32,
                       causal ? Shape{1, 1, kLength, 2} : Shape{1, 1, 2 * kLength + 512, 4});
    const HierarchicalInputs inputs{q, k, v, mask, kBlock, causal, 0.5};
    hierarchical_attention(inputs, {results[0], stats}, test_context());
    hierarchical_attention_backward(inputs, {results[0], stats},
                                    {dout, results[1], results[2], results[3]}, test_context());
    synchronize();
    for (int i = 0; i < 4; ++i) EXPECT_TRUE(holds(results[i], expected[i])) << "result " << i;
  });
}

TEST(Hierarchical, MatchesTheFormula) { expect_hierarchical(false); }

TEST(Hierarchical, MatchesTheCausalFormula) { expect_hierarchical(true); }

/// The soft top-k weights of the best `take` scores in [kFirst, end), by bisection.
Values best_weights(const Values& scores, int end, double k, std::size_t take) {
  Values sorted(scores.begin() + kFirst, scores.begin() + std::min(end, kLength));
  std::sort(sorted.rbegin(), sorted.rend());
  double low = -50;
  double high = 50;
  for (int round = 0; round < 70; ++round) {
    double sum = 0;
    for (const double score : sorted) sum += std::exp(std::min(score + (low + high) / 2, 0.0));
    (sum < k ? low : high) = (low + high) / 2;
  }
  for (double& score : sorted) score = std::exp(std::min(score + high, 0.0));
  sorted.resize(take);
  return sorted;
}

TEST(Routing, EachRunChoosesAmongTheTokensBeforeIt) {
  constexpr int kRun = 10;
  constexpr int kRuns = (kLength + kRun - 2) / kRun + 1;
  constexpr int kTake = 14;
  const auto formula = [](const Values& scores) {
    Values all;
    for (int run = 0; run < kRuns; ++run) {
      const Values some = best_weights(scores, kFirst + run * kRun, 12, kTake);
      all.insert(all.end(), some.begin(), some.end());
    }
    return all;
  };
  Random random(2);
  const Shape shape{1, kRuns, kTake};
  const Tensor scores = draw({1, kLength}, random), upstream = draw(shape, random),
               mask = padding();
  const Tensor weights(DType::f32, shape), indices(DType::i64, shape);
  const Tensor runs(DType::i64, {1, kLength}), gradient(DType::f32, {1, kLength});
  const Router router{{scores, mask, 12, 1}, kTake, kRun, kLength};
  route(router, {weights, indices, runs}, test_context());
  route_backward(router, upstream, gradient, test_context());
  synchronize();
  EXPECT_TRUE(holds(weights, formula(scores.values())));
  EXPECT_TRUE(holds(gradient, differences(scores.values(), upstream.values(), formula)));
  EXPECT_EQ(indices.get({0, 0, 0, 0}), -1);
  EXPECT_EQ(runs.get({0, 0, 0, kFirst + kRun - 1}), 0);
  EXPECT_EQ(runs.get({0, 0, 0, kFirst + kRun}), 1);
}

TEST(Routing, SoftTopKSaturatesTheHighest) {
  const Tensor scores(DType::f32, {1, 4}, {0, 100, std::log(3.0), -INFINITY});
  const Tensor weights(DType::f32, {1, 4});
  soft_top_k({scores, {}, 2, 1}, weights, test_context());
  synchronize();
  EXPECT_TRUE(holds(weights, {0.25, 1, 0.75, 0}));
}

}  // namespace
}  // namespace attention_grid::test
