// Seeded random cases against the float64 reference: outputs and every gradient.
#include <gtest/gtest.h>

#include <cmath>

#include "support/compare.h"
#include "support/reference.h"

namespace attention_grid::test {
namespace {

struct Feature {
  const char* name;
  const char* options;
  const char* pattern;
};

constexpr Feature kFeatures[] = {
    {"plain", "", ""},
    {"causal", "causal", ""},
    {"top_left", "causal top_left", ""},
    {"mask", "mask", ""},
    {"kv_lengths", "kv_lengths", ""},
    {"scale", "scale", ""},
    {"softcap", "softcap", ""},
    {"bias", "bias", ""},
    {"relative_bias", "relative_bias", ""},
    {"alibi", "alibi", ""},
    {"sinks", "sinks", ""},
    {"dropout", "dropout", ""},
    {"lse_gradient", "lse_gradient", ""},
    {"strided", "strided", ""},
    {"window", "", "window"},
    {"padding", "", "padding"},
    {"documents", "", "documents"},
    {"global", "", "window global |"},
    {"prefix", "", "window prefix |"},
    {"buckets", "", "buckets"},
    {"keep", "", "keep"},
    {"branches", "", "branches"},
    {"blocks", "", "blocks"},
};
constexpr int kFeatureCount = std::size(kFeatures);

Case with(Case c, const Feature& feature) {
  if (*feature.options != 0) c.options.append(c.options.empty() ? "" : " ").append(feature.options);
  if (*feature.pattern != 0) {
    c.pattern = c.pattern.empty() ? feature.pattern : c.pattern + " " + feature.pattern + " &";
  }
  return c;
}

class Features : public testing::TestWithParam<int> {
 protected:
  static const Feature& feature() { return kFeatures[GetParam()]; }

  /// Each test has its own run of seeds.
  static Case draw(int test, int index) {
    return with(random_case(test * 10'000 + GetParam() * 100 + index), feature());
  }
};

TEST_P(Features, Alone) {
  for (int index = 0; index < 6; ++index) EXPECT_TRUE(matches_reference(draw(1, index)));
}

TEST_P(Features, InPairs) {
  for (int other = 1; other < GetParam(); ++other) {
    EXPECT_TRUE(matches_reference(with(draw(2, other), kFeatures[other])));
  }
}

TEST_P(Features, FewQueriesOverManyKeys) {
  for (int index = 0; index < 3; ++index) {
    Case c = draw(3, index);
    Random random(c.seed);
    c.batch = 2;
    c.kv_heads = random.between(1, 2);
    c.heads = c.kv_heads * random.pick({1, 3, 4, 8});
    c.queries = random.pick({1, 1, 2, 4});
    c.keys = index == 0 ? random.between(1540, 2400) : random.between(1, 500);
    EXPECT_TRUE(matches_reference(c));
  }
}

TEST_P(Features, OverManyTiles) {
  Case c = draw(4, 0);
  Random random(c.seed);
  c.batch = c.kv_heads = 1;
  c.heads = random.between(1, 2);
  c.keys = random.between(520, 660);
  c.queries = random.pick({c.keys, c.keys, random.between(300, 700)});
  c.width = c.value_width = random.pick({16, 64});
  EXPECT_TRUE(matches_reference(c));
}

TEST_P(Features, WithNanInKeysThatNoQuerySees) {
  for (int index = 0; index < 3; ++index) {
    const char* options = index == 0 ? "nan kv_lengths" : "nan";
    EXPECT_TRUE(
        matches_reference(with(draw(5, index), {"", options, index == 1 ? "padding" : ""})));
  }
}

INSTANTIATE_TEST_SUITE_P(Attention, Features, testing::Range(0, kFeatureCount),
                         [](const auto& test) { return kFeatures[test.param].name; });

TEST(Attention, SeveralRunsOfQueriesOverPiecesOfKeys) {
  for (const char* pattern : {"", "padding", "buckets"}) {
    const Case c{.seed = 1,
                 .dtype = *pattern == 0 ? DType::f32 : DType::bf16,
                 .batch = 1,
                 .heads = 2,
                 .kv_heads = 1,
                 .queries = 130,
                 .keys = 4300,
                 .width = 5,
                 .value_width = 8,
                 .options = "causal sinks",
                 .pattern = pattern};
    EXPECT_TRUE(matches_reference(c));
  }
}

// It is an fp32 sum, so the rounding of `out` must not reach it.
TEST(Attention, TheGradientOfSinksIsFinerThanBf16) {
  for (const char* pattern : {"", "branches"}) {
    const Instance instance({.dtype = DType::bf16,
                             .heads = 4,
                             .options = "causal sinks dropout lse_gradient",
                             .pattern = pattern});
    const Expected expected = compute_reference(instance).sinks;
    for_each_kernel_set([&] {
      const std::vector<double> values = instance.train().sinks.values();
      for (std::size_t h = 0; h < values.size(); ++h) {
        EXPECT_NEAR(values[h], expected.values[h], 1e-4 * std::sqrt(expected.squares[h]));
      }
    });
  }
}

TEST(Attention, ManyFeaturesAtOnce) {
  for (int seed = 60'000; seed < 60'030; ++seed) {
    Random random(seed);
    Case c = random_case(seed);
    for (const Feature& feature : kFeatures) {
      if (random.chance(*feature.pattern == 0 ? 0.5 : 0.1)) c = with(c, feature);
    }
    EXPECT_TRUE(matches_reference(c));
  }
}

TEST(Attention, RandomCompositionsOfPatterns) {
  for (int seed = 70'000; seed < 70'050; ++seed) {
    Random random(seed);
    Case c = random_case(seed);
    c.pattern = random_formula(random.between(1, 4), random);
    c.options = random.pick({"", "causal", "kv_lengths", "top_left", "alibi dropout"});
    EXPECT_TRUE(matches_reference(c));
  }
}

TEST(Attention, SplitUnionsAndRegroupedQueries) {
  Case c{.batch = 1, .kv_heads = 1, .queries = 400, .keys = 660, .width = 8, .value_width = 8};
  c.seed = 1;
  c.options = "causal sinks dropout nan";
  c.pattern = "window buckets |";
  EXPECT_TRUE(matches_reference(c));
  c.seed = 4;
  c.dtype = DType::bf16;
  c.options = "kv_lengths relative_bias lse_gradient";
  c.pattern = "intervals documents | global |";
  EXPECT_TRUE(matches_reference(c));
}

TEST(Attention, WideHeads) {
  std::uint64_t seed = 80'000;
  for (const int width : {129, 192, 256, 300, 512}) {
    for (const int queries : {1, 67}) {
      Case c = random_case(++seed);
      c.batch = c.kv_heads = 1;
      c.heads = 2;
      c.queries = queries;
      c.keys = 101;
      c.width = width;
      c.value_width = width == 192 ? 128 : width;
      c.options = "causal";
      EXPECT_TRUE(matches_reference(c));
    }
  }
}

TEST(Attention, NineHeadsOnThreeAtAnOddWidthInEachDType) {
  for (const DType dtype : {DType::f32, DType::f64, DType::bf16, DType::f16}) {
    if (!supports(dtype)) continue;
    EXPECT_TRUE(matches_reference(
        Case{.dtype = dtype, .heads = 9, .kv_heads = 3, .width = 59, .value_width = 59}));
  }
}

}  // namespace
}  // namespace attention_grid::test
