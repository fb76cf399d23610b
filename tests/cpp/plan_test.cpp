// Plans against the patterns' definitions, pair by pair, and the cost of what they hold.
#include <gtest/gtest.h>

#include <algorithm>

#include "backend/backend.h"
#include "ops/planner.h"
#include "support/case.h"

namespace attention_grid::test {
namespace {

class Plans {
 public:
  explicit Plans(const Instance& instance)
      : call_(Backend::begin({.allocator = &allocator_}, test_device())) {
    const Case& c = instance.c;
    const Planner planner(instance.inputs(), {c.batch, c.heads, c.queries, c.keys},
                          Checker("plan", test_device()));
    for (int pass = 0; pass < planner.passes(); ++pass) plans_.push_back(planner.plan(pass, call_));
    synchronize();
  }

  const std::vector<Plan>& all() const { return plans_; }
  const Plan& only() const { return plans_.front(); }

 private:
  PoisoningAllocator allocator_;
  Call call_;
  std::vector<Plan> plans_;
};

bool is_permutation(const Table<const int32_t>& map, int b, int h, int count) {
  if (!map) return true;
  std::vector<int32_t> rows(map.at(b, h), map.at(b, h) + count);
  std::ranges::sort(rows);
  return rows.front() == 0 && rows.back() == count - 1 &&
         std::ranges::adjacent_find(rows) == rows.end();
}

// Adds 1 to counts[query row][key row] for each pair that the plan shows.
void paint(const Plan& plan, int b, int h, std::vector<int>& counts) {
  ASSERT_TRUE(is_permutation(plan.query_rows, b, h, plan.queries));
  ASSERT_TRUE(is_permutation(plan.key_rows, b, h, plan.keys));
  for (int32_t query = 0; query < plan.queries; ++query) {
    const RowSpans spans = plan.row_spans(b, h, query);
    ASSERT_TRUE(spans.fixed.empty() || plan.has_fixed_spans);
    ASSERT_TRUE(spans.fixed.empty() || spans.near.empty() || spans.fixed.end <= spans.near.begin);
    for (const Span span : {spans.fixed, spans.near}) {
      ASSERT_TRUE(span.empty() || (span.begin >= 0 && span.end <= plan.key_count(b, h)));
      for (int32_t key = span.begin; key < span.end; ++key) {
        if (plan.cells && (plan.row_bits(b, h, query, key / kCell) >> key % kCell & 1) == 0)
          continue;
        ++counts[plan.query_row(b, h, query) * plan.keys + plan.key_row(b, h, key)];
      }
    }
  }
}

void expect_plans_to_equal_the_definition(const Case& c) {
  SCOPED_TRACE(testing::Message() << c);
  const Instance instance(c);
  const Plans plans(instance);
  for (int b = 0; b < c.batch; ++b) {
    for (int h = 0; h < c.heads; ++h) {
      std::vector<int> counts(static_cast<std::size_t>(c.queries) * c.keys);
      for (const Plan& plan : plans.all()) ASSERT_NO_FATAL_FAILURE(paint(plan, b, h, counts));
      for (int pair = 0; pair < c.queries * c.keys; ++pair) {
        const int row = pair / c.keys;
        const int key = pair % c.keys;
        if (counts[pair] == instance.count(b, h, row, key)) continue;
        FAIL() << "b " << b << ", h " << h << ", row " << row << ", key " << key << " counts "
               << counts[pair] << " times";
      }
    }
  }
}

Case plan_case(std::uint64_t seed, const std::string& pattern) {
  Random random(seed);
  Case c = random_case(seed);
  c.batch = random.between(1, 2);
  c.heads = c.kv_heads = random.between(1, 2);
  c.width = c.value_width = 0;
  c.options = random.pick(
      {"", "", "causal", "top_left", "kv_lengths", "causal kv_lengths", "causal top_left", "mask"});
  c.pattern = pattern;
  return c;
}

constexpr const char* kLinearPatterns[] = {
    "padding",
    "prefix",
    "documents",
    "packed",
    "intervals",
    "intervals global | padding &",
    "intervals buckets &",
    "global",
    "buckets",
    "keep",
    "dilated",
    "branches padding &",
    "causal prefix |",
    "window prefix |",
    "window global |",
    "prefix global |",
    "window causal & global | prefix |",
    "window global | padding & documents &",
    "window prefix | packed &",
    "causal prefix | padding & documents &",
    "buckets keep & window &",
    "documents buckets & padding &",
    "documents documents & buckets & dilated &",
};

TEST(Plan, IntervalsFiltersAndGroupsAreRightAndNeedNoCells) {
  std::uint64_t seed = 0;
  for (const char* pattern : kLinearPatterns) {
    for (int draw = 0; draw < 12; ++draw) {
      const Case c = plan_case(++seed, pattern);
      expect_plans_to_equal_the_definition(c);
      EXPECT_TRUE(c.has("mask") || !Plans(Instance(c)).only().cells) << c;
    }
  }
}

TEST(Plan, RandomCompositionsEqualTheirDefinition) {
  for (std::uint64_t seed = 1000; seed < 1800; ++seed) {
    Random random(seed);
    expect_plans_to_equal_the_definition(
        plan_case(seed, random_formula(random.between(1, 5), random)));
  }
}

Case large_case(std::uint64_t seed, const std::string& pattern) {
  Case c = plan_case(seed, pattern);
  c.batch = 1 + seed % 2;
  c.heads = c.kv_heads = 3 - c.batch;
  c.queries = seed % 3 == 0 ? 520 : 270;
  c.keys = seed % 3 == 0 ? 520 : 980;
  return c;
}

TEST(Plan, ALargeUnionWithAnyOneStructuredRuleNeedsNoCells) {
  std::uint64_t seed = 0;
  for (const char* pattern :
       {"window buckets |", "documents window | padding &", "window global | buckets | prefix |",
        "global buckets |", "dilated packed causal & |", "window padding |", "intervals packed |",
        "window buckets keep & intervals & | branches &"}) {
    for (int draw = 0; draw < 3; ++draw) {
      const Case c = large_case(++seed, pattern);
      expect_plans_to_equal_the_definition(c);
      const Instance instance(c);
      const Plans plans(instance);
      for (const Plan& plan : plans.all()) EXPECT_TRUE(c.has("mask") || !plan.cells) << c;
    }
  }
}

TEST(Plan, LargeRandomCompositionsEqualTheirDefinition) {
  for (std::uint64_t seed = 2000; seed < 2030; ++seed) {
    Random random(seed);
    const std::string formula = random_formula(random.between(1, 3), random);
    expect_plans_to_equal_the_definition(large_case(
        seed, formula + random.pick({" window buckets | &", " intervals &", " global keep | &"})));
  }
}

// The pairs in the hulls of the tiles of 64 queries, over the visible pairs.
double overhead(const Plan& plan) {
  double visited = 0;
  double visible = 0;
  for (int32_t cell = 0; cell < plan.queries / kCell; ++cell) {
    Span reach;
    for (int32_t slot = cell * kCell; slot < (cell + 1) * kCell; ++slot) {
      const Span own = plan.row_spans(0, 0, slot).near;
      reach = hull(reach, own);
      visible += own.end - own.begin;
    }
    visited += kCell * (reach.end - reach.begin);
  }
  return visited / visible;
}

TEST(Plan, ScatteredIntervalsCostWhatTheyShowAndOrderedOnesStayInPlace) {
  constexpr int kLength = 1 << 14;
  Instance instance(
      {.batch = 1, .queries = kLength, .keys = kLength, .width = 0, .value_width = 0});
  const Tensor begin(DType::i32, {kLength});
  const Tensor end(DType::i32, {kLength});
  instance.visibility.pattern = patterns::intervals(begin, end);
  for (const int step : {1, 7919}) {
    for (const int longest : {64, 4096}) {
      begin.fill([&](const Index& i) { return i[3] * step % kLength; });
      end.fill([&](const Index& i) { return begin.get(i) + (i[3] % 50 == 0 ? longest : 64); });
      const Plans plans(instance);
      EXPECT_LT(overhead(plans.only()), 2.5) << step << " " << longest;
      if (step != 1 || longest != 64) continue;
      for (int32_t slot = 0; slot < kLength; ++slot) {
        ASSERT_EQ(plans.only().query_row(0, 0, slot), slot);
      }
    }
  }
}

TEST(Plan, PatternsThatMoveNoTokenHaveNoIndexMaps) {
  for (const char* pattern : {"window", "packed", "causal prefix |", "window prefix |", "blocks"}) {
    const Plans plans(Instance({.pattern = pattern}));
    EXPECT_FALSE(plans.only().query_rows || plans.only().key_rows) << pattern;
  }
}

TEST(Plan, AMaskThatIsAlikeForAllQueriesIsPadding) {
  Instance instance({});
  instance.mask =
      Tensor(DType::boolean, {2, 1, 1, 70}).fill([](const Index& i) { return i[3] % 2; });
  const Plans plans(instance);
  EXPECT_FALSE(plans.only().cells);
  EXPECT_TRUE(plans.only().shared_by_heads());
  EXPECT_EQ(plans.only().key_count(1, 1), 35);
}

TEST(Plan, ADenseCausalMaskBecomesSpansInOneTable) {
  Instance instance({.queries = 200, .keys = 200});
  instance.mask =
      Tensor(DType::boolean, {200, 200}).fill([](const Index& i) { return i[3] <= i[2]; });
  const Plans plans(instance);
  const Plan& plan = plans.only();
  EXPECT_EQ(plan.cells.batch | plan.cells.head | plan.spans.batch | plan.spans.head, 0);
  for (int32_t query = 0; query < 200; ++query) {
    EXPECT_EQ(plan.row_spans(0, 0, query).near.end, query + 1);
  }
  for (int32_t cell = 0; cell < 16; ++cell) {
    EXPECT_EQ(plan.cell(0, 0, cell / 4, cell % 4), cell % 4 <= cell / 4 ? kFullCell : kEmptyCell);
  }
}

TEST(Plan, BlocksOfWholeCellsHaveNoBitmaps) {
  Instance instance({.queries = 1000, .keys = 1000, .width = 0, .value_width = 0});
  const Tensor layout =
      Tensor(DType::boolean, {8, 8}).fill([](const Index& i) { return (i[2] + i[3]) % 2; });
  instance.visibility.pattern = patterns::blocks(layout, 128) & patterns::causal();
  EXPECT_EQ(Plans(instance).only().bitmaps, nullptr);
}

TEST(Plan, IdsMayUseAllSixtyFourBits) {
  Instance instance({.batch = 1, .queries = 40, .keys = 40});
  const Tensor ids(DType::i64, {40});
  constexpr int64_t kIds[] = {INT64_MAX, INT64_MIN, -1, INT64_MAX - 1};
  for (int token = 0; token < 40; ++token)
    static_cast<int64_t*>(ids.view().data)[token] = kIds[token % 4];
  instance.visibility.pattern = patterns::documents(ids);
  std::vector<int> counts(1600);
  paint(Plans(instance).only(), 0, 0, counts);
  for (int pair = 0; pair < 1600; ++pair) ASSERT_EQ(counts[pair], pair / 40 % 4 == pair % 4);
}

}  // namespace
}  // namespace attention_grid::test
