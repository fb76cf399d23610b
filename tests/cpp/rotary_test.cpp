#include "attention_grid/rotary.h"

#include <cmath>

#include "support/compare.h"
#include "support/device.h"
#include "support/random.h"

namespace attention_grid::test {
namespace {

constexpr int kPairs = 11;
constexpr int kWidth = 25;

double rotated(const Tensor& x, const Index& at, double position, bool interleaved) {
  const auto [b, h, i, c] = at;
  if (c >= 2 * kPairs) return x.get(at);
  const bool second = interleaved ? c % 2 == 1 : c >= kPairs;
  const std::int64_t gap = interleaved ? 1 : kPairs;
  const auto pair = static_cast<double>(interleaved ? c / 2 : c % kPairs);
  const double angle = position * std::pow(10000.0, -pair / kPairs);
  const double partner = second ? x.get({b, h, i, c - gap}) : -x.get({b, h, i, c + gap});
  return x.get(at) * std::cos(angle) + partner * std::sin(angle);
}

void expect_formula(DType dtype, Layout layout, bool interleaved) {
  Random random(1);
  const Shape shape{2, 3, 7, kWidth};
  const Tensor x = Tensor(dtype, shape, layout).fill([&](const Index&) { return random.normal(); });
  const Tensor positions =
      Tensor(DType::i32, {2, 7}).fill([&](const Index&) { return random.between(0, 1000000); });
  const Rotary rotary{positions, 5, 2 * kPairs, 10000, interleaved};
  for (const double direction : {1, -1}) {
    const Tensor expected = Tensor(DType::f64, shape).fill([&](const Index& at) {
      return rotated(x, at, direction * (5 + positions.get({0, 0, at[0], at[2]})), interleaved);
    });
    const Tensor out(dtype, shape, layout);
    (direction > 0 ? rotary_embedding : rotary_embedding_backward)(rotary, x, out, test_context());
    synchronize();
    // The angle of the millionth position is itself known to 1e-10 only.
    EXPECT_TRUE(holds(out, expected.values(),
                      4 * unit_roundoff(dtype) + (dtype == DType::f64 ? 1e-8 : 2e-6)));
    EXPECT_TRUE(out.gaps_are_untouched());
  }
}

TEST(Rotary, MatchesTheFormulaInBothDirections) {
  for_each_kernel_set([] {
    for (const DType dtype : {DType::f32, DType::f64, DType::bf16, DType::f16}) {
      for (const Layout layout : {Layout::heads_inside, Layout::stepped}) {
        if (!supports(dtype)) continue;
        expect_formula(dtype, layout, false);
        expect_formula(dtype, layout, true);
      }
    }
  });
}

TEST(Rotary, TakesFloatPositionsAndAScaling) {
  for_each_kernel_set([] {
    Random random(2);
    const Shape shape{1, 2, 6, kWidth};
    const Tensor x = Tensor(DType::f32, shape).fill([&](const Index&) { return random.normal(); });
    for (const DType dtype : {DType::f32, DType::f64, DType::bf16}) {
      const Tensor positions(dtype, {6}, {0.5, 0.75, -2.99, 3.99, 3.01, 1000000.25});
      Rotary rotary{positions, 5, 2 * kPairs};
      rotary.scaling = {.factor = 4, .ramp_start = 0, .ramp_end = 8, .magnitude = 0.5};
      for (const double direction : {1, -1}) {
        const Tensor expected = Tensor(DType::f64, shape).fill([&](const Index& at) {
          const double ramp = std::fmin(static_cast<double>(at[3] % kPairs) / 8, 1);
          const double position = (5 + positions.get({0, 0, 0, at[2]})) * (1 - 0.75 * ramp);
          return rotated(x, at, direction * position, false) * (at[3] < 2 * kPairs ? 0.5 : 1);
        });
        const Tensor out(DType::f32, shape);
        (direction > 0 ? rotary_embedding : rotary_embedding_backward)(rotary, x, out,
                                                                       test_context());
        synchronize();
        EXPECT_TRUE(holds(out, expected.values(), 2e-6));
      }
    }
  });
}

TEST(Rotary, TakesItsFactorsFromTables) {
  for_each_kernel_set([] {
    const Tensor x(DType::f32, {1, 1, 2, 3}, {1, 2, 9, 3, 4, 9});
    const Tensor cosines(DType::f32, {3, 1}, {7, 2, 0});
    const Tensor sines(DType::f32, {3, 1}, {7, 1, -1});
    const Tensor out(DType::f32, {1, 1, 2, 3});
    Rotary rotary;
    rotary.offset = 1;
    rotary.cosines = cosines;
    rotary.sines = sines;
    rotary_embedding(rotary, x, out, test_context());
    synchronize();
    EXPECT_TRUE(holds(out, {0, 5, 9, 4, -3, 9}));
    rotary_embedding_backward(rotary, x, out, test_context());
    synchronize();
    EXPECT_TRUE(holds(out, {4, 3, 9, -4, 3, 9}));
  });
}

TEST(Rotary, WorksInPlace) {
  const Tensor x(DType::f32, {1, 1, 2, 2}, {1, 0, 1, 0});
  rotary_embedding({}, x, x, test_context());
  synchronize();
  EXPECT_TRUE(holds(x, {1, 0, std::cos(1.0), std::sin(1.0)}));
}

}  // namespace
}  // namespace attention_grid::test
