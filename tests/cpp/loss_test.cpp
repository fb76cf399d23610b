#include "attention_grid/loss.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "support/compare.h"
#include "support/device.h"
#include "support/random.h"

namespace attention_grid::test {
namespace {

constexpr double kInfinite = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr std::int64_t kRows = 4;

std::vector<double> row_of(const Tensor& matrix, std::int64_t row) {
  std::vector<double> values(matrix.shape()[1]);
  for (std::int64_t c = 0; double& value : values) value = matrix.get({0, 0, row, c++});
  return values;
}

Tensor exact_log_softmax(const Tensor& logits) {
  std::vector<double> all;
  for (std::int64_t row = 0; row < logits.shape()[0]; ++row) {
    const std::vector<double> x = row_of(logits, row);
    const double top = std::ranges::max(x);
    double sum = 0;
    for (const double value : x) sum += std::exp(value - top);
    for (const double value : x) all.push_back(value - top - std::log(sum));
  }
  return {DType::f64, logits.shape(), all};
}

/// Each element is within a rounding to its dtype, and `slack`, of `expected`.
void expect_close(const Tensor& got, double slack,
                  const std::function<double(const Index&)>& expected) {
  const DType dtype = got.view().dtype;
  const std::vector<double> exact = Tensor(DType::f64, got.shape()).fill(expected).values();
  const std::vector<double> values = got.values();
  const double relative = unit_roundoff(dtype) + 64 * unit_roundoff(accumulator_dtype(dtype));
  slack += dtype == DType::f16 ? 0x1p-25 : 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    ASSERT_NEAR(values[i], exact[i], relative * std::abs(exact[i]) + slack) << "element " << i;
  }
  EXPECT_TRUE(got.gaps_are_untouched());
}

void for_each_matrix(const std::function<void(const Tensor& logits, Layout, Random&)>& test) {
  for_each_kernel_set([&] {
    Random random(1);
    for (const DType dtype : {DType::f32, DType::f64, DType::bf16, DType::f16}) {
      for (const std::int64_t classes : {1, 7, 64, 333, 2051, 17001}) {
        if (!supports(dtype)) continue;
        const Layout layout = random.pick({Layout::contiguous, Layout::contiguous, Layout::stepped,
                                           Layout::odd_offset, Layout::transposed});
        SCOPED_TRACE(testing::Message() << classes << " classes, dtype " << static_cast<int>(dtype)
                                        << ", layout " << static_cast<int>(layout));
        const Tensor logits(dtype, {kRows, classes}, layout);
        test(logits.fill([&](const Index&) { return 3 * random.normal(); }), layout, random);
      }
    }
  });
}

TEST(Loss, MatchesTheFormula) {
  for_each_matrix([](const Tensor& logits, Layout layout, Random& random) {
    const DType real = accumulator_dtype(logits.view().dtype);
    const int classes = static_cast<int>(logits.shape()[1]);
    const std::vector<double> ids = {0, -100, classes - 1.0, 1.0 * random.between(0, classes - 1)};
    const Tensor targets(random.pick({DType::i32, DType::i64}), {kRows}, ids);
    const Tensor weights(real, {kRows}, {1, 5, -2, 0.25});
    const Tensor log_p = exact_log_softmax(logits);
    std::vector<double> best;
    for (std::int64_t row = 0; row < kRows; ++row) {
      const std::vector<double> x = row_of(logits, row);
      best.push_back(static_cast<double>(std::ranges::max_element(x) - x.begin()));
    }

    const Tensor losses(real, {kRows});
    const Tensor predictions(random.pick({DType::i32, DType::i64}), {kRows});
    const Tensor gradient =
        random.chance(0.5) ? logits : Tensor(logits.view().dtype, logits.shape(), layout);
    cross_entropy({logits, targets, weights}, {losses, gradient, predictions}, test_context());
    synchronize();
    EXPECT_EQ(predictions.values(), best);
    expect_close(losses, 1e-14, [&](const Index& at) {
      const auto target = static_cast<std::int64_t>(ids[at[3]]);
      return target < 0 ? 0 : -log_p.get({0, 0, at[3], target});
    });
    expect_close(gradient, 1e-14, [&](const Index& at) {
      const double hit = static_cast<double>(at[3]) == ids[at[2]] ? 1 : 0;
      return ids[at[2]] < 0 ? 0 : weights.get({0, 0, 0, at[2]}) * (std::exp(log_p.get(at)) - hit);
    });
  });
}

TEST(Loss, SmoothsWeighsAndCaps) {
  for_each_matrix([](const Tensor& logits, Layout layout, Random& random) {
    const DType real = accumulator_dtype(logits.view().dtype);
    const int classes = static_cast<int>(logits.shape()[1]);
    const std::vector<double> ids = {0, -100, classes - 1.0, 1.0 * random.between(0, classes - 1)};
    const Tensor targets(DType::i64, {kRows}, ids);
    const bool weighs = random.chance(0.7);
    const Tensor class_weight = Tensor(real, {classes}, Layout::stepped).fill([&](const Index&) {
      return weighs ? random.between(0, 8) / 4.0 : 1.0;
    });
    CrossEntropy inputs{logits, targets, {}};
    if (weighs) inputs.class_weight = class_weight;
    inputs.label_smoothing = random.pick({0.0, 0.25, 0.25, 1.0});
    if (random.chance(0.6)) inputs.softcap = 4;

    const Tensor capped = Tensor(DType::f64, logits.shape()).fill([&](const Index& at) {
      return inputs.softcap ? 4 * std::tanh(logits.get(at) / 4) : logits.get(at);
    });
    const Tensor log_p = exact_log_softmax(capped);
    double totals[kRows] = {};
    double expected[kRows] = {};
    const Tensor shares = Tensor(DType::f64, logits.shape()).fill([&](const Index& at) {
      const double hit = static_cast<double>(at[3]) == ids[at[2]] ? 1 - inputs.label_smoothing : 0;
      const double weight = ids[at[2]] < 0 ? 0 : class_weight.get({0, 0, 0, at[3]});
      const double share = weight * (hit + inputs.label_smoothing / classes);
      totals[at[2]] += share;
      expected[at[2]] -= share * log_p.get(at);
      return share;
    });

    const Tensor losses(real, {kRows});
    const Tensor gradient =
        random.chance(0.5) ? logits : Tensor(logits.view().dtype, logits.shape(), layout);
    cross_entropy(inputs, {losses, gradient, {}}, test_context());
    synchronize();
    // The float64 sums above are plain ones.
    expect_close(losses, 1e-11, [&](const Index& at) { return expected[at[3]]; });
    expect_close(gradient, 1e-13 + 8 * unit_roundoff(real), [&](const Index& at) {
      const double slope = inputs.softcap ? 1 - std::pow(capped.get(at) / 4, 2) : 1;
      return slope * (totals[at[2]] * std::exp(log_p.get(at)) - shares.get(at));
    });
  });
}

TEST(Loss, LogSoftmaxMatchesTheFormulaInBothDirections) {
  for_each_matrix([](const Tensor& logits, Layout layout, Random& random) {
    const DType dtype = logits.view().dtype;
    const double slack = 64 * unit_roundoff(accumulator_dtype(dtype));
    const Tensor log_p = exact_log_softmax(logits);
    const Tensor out = random.chance(0.5) ? logits : Tensor(dtype, logits.shape());
    log_softmax(logits, out, test_context());
    synchronize();
    expect_close(out, slack, [&](const Index& at) { return log_p.get(at); });

    double totals[kRows] = {};
    const Tensor upstream = Tensor(dtype, logits.shape()).fill([&](const Index& at) {
      const double value = random.between(-8, 8) / 8.0;
      totals[at[2]] += value;
      return value;
    });
    const Tensor gradient(dtype, logits.shape(), layout);
    log_softmax_backward(out, upstream, gradient, test_context());
    synchronize();
    expect_close(gradient, slack, [&](const Index& at) {
      return upstream.get(at) - std::exp(out.get(at)) * totals[at[2]];
    });
  });
}

/// Replaces the logits by their gradient.
Tensor losses_of(const Tensor& logits, const std::vector<double>& ids, const Tensor& weights = {},
                 std::int64_t ignore_index = -100) {
  const Shape rows = {logits.shape()[0]};
  const Tensor targets(DType::i64, rows, ids);
  Tensor losses(DType::f32, rows);
  cross_entropy({logits, targets, weights, ignore_index}, {losses, logits, {}}, test_context());
  synchronize();
  return losses;
}

TEST(Loss, WeighsEachRowsGradient) {
  const Tensor logits(DType::f32, {3, 4}, std::vector<double>(12));
  const Tensor losses = losses_of(logits, {-100, 1, 2}, Tensor(DType::f32, {3}, {0, 1, 2}));
  EXPECT_TRUE(holds(losses, {0, std::log(4), std::log(4)}));
  EXPECT_TRUE(holds(logits, {0, 0, 0, 0, 0.25, -0.75, 0.25, 0.25, 0.5, 0.5, -1.5, 0.5}, 0));
}

TEST(Loss, IsZeroWhenOnlyTheTargetIsFinite) {
  for_each_kernel_set([] {
    const Tensor logits = Tensor(DType::f32, {1, 100000}).fill([](const Index& at) {
      return at[3] == 70001 ? -3e38 : -kInfinite;
    });
    EXPECT_TRUE(holds(losses_of(logits, {70001}), {0}, 0));
    EXPECT_TRUE(holds(logits, std::vector<double>(100000), 0));
  });
}

TEST(Loss, KeepsTheDigitsOfASureModel) {
  const Tensor logits(DType::f32, {1, 2}, {1e6, 1e6 - 30});
  const double doubt = std::exp(-30);
  EXPECT_NEAR(losses_of(logits, {0}).values()[0], doubt, 1e-5 * doubt);
  EXPECT_NEAR(logits.values()[0], -doubt, 1e-5 * doubt);
}

TEST(Loss, KeepsNanWithinRowsThatCount) {
  for_each_kernel_set([] {
    const Tensor logits(DType::f32, {5, 2}, {kNan, 0, 0, kNan, kNan, kNan, 0, 0, -kInfinite, 0});
    const Tensor losses = losses_of(logits, {0, 0, 1, 0, 0}, {}, 1);
    const std::vector<double> values = losses.values();
    EXPECT_TRUE(std::isnan(values[0]) && std::isnan(values[1]));
    EXPECT_EQ(values[2], 0);
    EXPECT_EQ(values[4], kInfinite);
    EXPECT_TRUE(holds(logits, {kNan, kNan, kNan, kNan, 0, 0, -0.5, 0.5, -1, 1}));
  });
}

TEST(Loss, NeverFollowsATargetOutOfRange) {
  for (const double target : {-1.0, 2.0, 0x1p32, -0x1p40}) {
    const Tensor logits(DType::f32, {2, 2}, {0, 0, 0, 0});
    if (test_device().kind == DeviceKind::cpu) {
      EXPECT_THROW(losses_of(logits, {0, target}), std::invalid_argument);
      EXPECT_TRUE(holds(logits, {0, 0, 0, 0}, 0));
    } else {
      EXPECT_TRUE(holds(losses_of(logits, {0, target}), {std::log(2), kNan}));
      EXPECT_TRUE(holds(logits, {-0.5, 0.5, kNan, kNan}));
    }
  }
}

TEST(Loss, TakesNoRowsButRefusesWhatDoesNotFit) {
  EXPECT_EQ(losses_of(Tensor(DType::f32, {0, 3}), {}).size(), 0);
  EXPECT_THROW(losses_of(Tensor(DType::f32, {1, 0}), {-100}), std::invalid_argument);
  const Tensor logits(DType::f32, {2, 3});
  EXPECT_THROW(losses_of(logits, {0, 0}, Tensor(DType::f32, {3})), std::invalid_argument);
  EXPECT_THROW(cross_entropy({logits, Tensor(DType::i32, {1}, {0}), {}}, {}),
               std::invalid_argument);
  EXPECT_THROW(log_softmax(logits, Tensor(DType::f16, {2, 3})), std::invalid_argument);
  EXPECT_THROW(log_softmax_backward(logits, Tensor(DType::f32, {2, 2}), logits),
               std::invalid_argument);
}

}  // namespace
}  // namespace attention_grid::test
