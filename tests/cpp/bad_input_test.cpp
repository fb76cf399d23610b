// Spoiled arguments get an error that names one of them and changes nothing, or else the same
// results under any strides. The sanitizers see to the rest.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "support/compare.h"
#include "support/op_table.h"

namespace attention_grid::test {
namespace {

struct Trial {
  std::uint64_t seed = 0;
  AxisSizes sizes{};
  DType dtype = DType::f32;
  std::vector<Spoil> spoils{};
};

/// Whether the part of a message after the op's name has this word.
bool mentions(std::string message, const std::string& name) {
  std::ranges::replace_if(
      message, [](char c) { return c == ',' || c == ')'; }, ' ');
  return message.find(" " + name + " ") != std::string::npos;
}

bool alike(const std::vector<std::vector<double>>& a, const std::vector<std::vector<double>>& b,
           double tolerance) {
  const auto same = [=](double x, double y) {
    return x == y || (std::isnan(x) && std::isnan(y)) ||
           std::abs(x - y) <= tolerance * (1 + std::abs(x));
  };
  return std::ranges::equal(a, b, [&](auto& x, auto& y) { return std::ranges::equal(x, y, same); });
}

/// Returns whether the call was accepted.
bool check(const TableOp& op, const Trial& t) {
  std::vector<std::vector<double>> results[2];
  std::string history;
  for (const bool strided : {true, false}) {
    Arguments a(t.seed, t.sizes, t.dtype, strided, t.spoils);
    const BoundCall call = op.bind(a);
    const AxisSizes& s = t.sizes;
    history = "seed " + std::to_string(t.seed) + ", sizes " +
              testing::PrintToString(Shape{s.b, s.h, s.g, s.n, s.m, s.d, s.e}) + ": " + a.history();
    const auto before = a.values(false);
    try {
      call(test_context());
    } catch (const std::invalid_argument& error) {
      const bool known = t.spoils.size() == 1 && !a.invalid().empty();
      EXPECT_TRUE(std::ranges::any_of(known ? a.invalid() : a.names(),
                                      [&](auto& name) { return mentions(error.what(), name); }))
          << history << error.what();
      EXPECT_TRUE(alike(a.values(false), before, 0)) << history << "wrote before " << error.what();
      EXPECT_TRUE(strided) << history << "only contiguous tensors are refused";
      return false;
    }
    EXPECT_TRUE(a.invalid().empty() || t.spoils.size() > 1) << history << "was accepted";
    EXPECT_TRUE(a.gaps_are_untouched()) << history;
    results[strided ? 1 : 0] = a.values(true);
  }
  EXPECT_TRUE(alike(results[0], results[1], 64 * unit_roundoff(t.dtype))) << history;
  return true;
}

int count_arguments(const TableOp& op) {
  Arguments a(0, {}, DType::f32, false);
  op.bind(a);
  return a.count();
}

class BadInput : public testing::TestWithParam<TableOp> {};

TEST_P(BadInput, EachArgumentSpoiledInEachWay) {
  ASSERT_TRUE(check(GetParam(), {}));
  const int count = count_arguments(GetParam());
  for (int index = 0; index < count * Arguments::kWays && !HasFailure(); ++index) {
    const AxisSizes small = {.h = 2, .g = 1, .n = 3, .m = 6, .d = 4, .e = 3};
    check(GetParam(), {static_cast<std::uint64_t>(index),
                       small,
                       DType::f32,
                       {{index / Arguments::kWays, index % Arguments::kWays}}});
  }
}

TEST_P(BadInput, EachSizeEmptyOrHugeBesideAnEmptyOne) {
  using S = AxisSizes;
  constexpr std::int64_t S::*kAxes[] = {&S::b, &S::h, &S::n, &S::m, &S::d, &S::e};
  for (const auto axis : kAxes) {
    for (const auto empty : kAxes) {
      Trial trial;
      trial.sizes.*axis = (std::int64_t{1} << 32) + 2;
      trial.sizes.*empty = 0;
      check(GetParam(), trial);
    }
  }
}

TEST_P(BadInput, RandomSizesWithUpToThreeArgumentsSpoiled) {
  const int count = count_arguments(GetParam());
  const std::vector<std::string> sets = kernel_sets();
  for (std::uint64_t seed = 0; seed < 40 && !HasFailure(); ++seed) {
    Random random(seed);
    use_kernel_set(sets[(seed + 1) % sets.size()]);
    const auto size = [&] { return random.pick({1, 2, 3, 17}); };
    Trial trial{seed,
                {random.between(1, 2), 0, random.between(1, 2), size(), size(), size(), size()}};
    trial.sizes.h = trial.sizes.g * random.between(1, 3);
    trial.dtype = random.pick({DType::f32, DType::f64, DType::bf16, DType::f16});
    trial.spoils.resize(random.between(0, 3));
    // The later ways are refused at once, whatever else is wrong.
    for (Spoil& spoil : trial.spoils) spoil = {random.between(0, count - 1), random.between(0, 13)};
    check(GetParam(), trial);
  }
  use_kernel_set(sets[0]);
}

INSTANTIATE_TEST_SUITE_P(Of, BadInput, testing::ValuesIn(op_table()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace attention_grid::test
