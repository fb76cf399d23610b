// Kept plans: when they serve, that they are never stale, and what they hold.
#include "attention_grid/plan_cache.h"

#include <gtest/gtest.h>

#include <thread>

#include "support/case.h"

namespace attention_grid::test {
namespace {

constexpr int kKeys = 2100;

std::vector<std::vector<double>> trained(const Instance& instance, PlanCache* plans) {
  const Results r = instance.train({.plans = plans});
  return {r.out.values(), r.q.values(), r.k.values(), r.v.values()};
}

// Few queries and narrow heads, so that the plan is worth keeping and the call is quick.
Case long_case(const std::string& pattern, std::uint64_t seed = 0) {
  return {
      .seed = seed, .queries = 20, .keys = kKeys, .width = 1, .value_width = 1, .pattern = pattern};
}

Instance with_padding(const Tensor& flags, int hidden_key) {
  Instance instance(long_case(""));
  flags.fill([&](const Index& i) { return i[3] != hidden_key; });
  instance.visibility.pattern = patterns::padding(flags);
  return instance;
}

// Changes the first element of a tensor of a pattern, or the last, within what its rule allows.
void change(const View& view, bool last) {
  std::int64_t offset = 0;
  for (int axis = 0; last && axis < view.rank; ++axis) {
    offset += (view.shape[axis] - 1) * view.strides[axis];
  }
  const auto other = [](auto& x) { x = x == 0 ? 1 : 0; };
  if (view.dtype == DType::boolean) other(static_cast<std::uint8_t*>(view.data)[offset]);
  if (view.dtype == DType::i32) other(static_cast<std::int32_t*>(view.data)[offset]);
  if (view.dtype == DType::i64) other(static_cast<std::int64_t*>(view.data)[offset]);
}

TEST(PlanCache, BackwardAndLaterCallsUseThePlanOfTheFirst) {
  PlanCache plans;
  const Tensor flags(DType::boolean, {2, kKeys});
  const Instance instance = with_padding(flags, 5);
  EXPECT_EQ(trained(instance, &plans), trained(instance, nullptr));
  const Tensor equal(DType::boolean, {2, kKeys}, Layout::stepped);
  EXPECT_EQ(trained(with_padding(equal, 5), &plans), trained(instance, nullptr));
  EXPECT_EQ(plans.info().built, 1);
  EXPECT_EQ(plans.info().reused, 3);
}

// One cache serves all the cases, so a key that left anything out would give a wrong result.
TEST(PlanCache, NeverChangesABit) {
  PlanCache plans;
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    Random random(seed);
    Case c = long_case(random_formula(random.between(1, 4), random) + " padding &", seed);
    c.options = random.pick({"", "causal", "top_left", "kv_lengths", "mask strided"});
    SCOPED_TRACE(testing::Message() << c);
    Instance instance(c);
    const auto is_right = [&] { return trained(instance, &plans) == trained(instance, nullptr); };
    ASSERT_TRUE(is_right());
    if (instance.kv_lengths) {
      change(instance.kv_lengths, true);
    } else {
      instance.settings.causal = !instance.settings.causal;
    }
    ASSERT_TRUE(is_right());
  }
  EXPECT_GE(plans.info().reused, plans.info().built * 9 / 10);
}

TEST(PlanCache, AChangeAtEitherEndOfAnyTensorIsSeen) {
  constexpr int kQueries = 64;
  const auto zeros = [](DType dtype, const Shape& shape) {
    return Tensor(dtype, shape, Layout::stepped).fill([](const Index&) { return 0; });
  };
  const Tensor lengths = zeros(DType::i64, {2});
  const Tensor offsets = zeros(DType::i32, {2, 1});
  const Tensor other_offsets = zeros(DType::i64, {2, 1});
  const Tensor flags = zeros(DType::boolean, {2, kKeys});
  const Tensor ids = zeros(DType::i32, {2, kKeys});
  const Tensor q_ids = zeros(DType::i64, {2, 2, kQueries});
  const Tensor ends = zeros(DType::i32, {2, 2, kQueries});
  const Tensor k_ids = zeros(DType::i64, {2, 2, kKeys});
  const Tensor q_flags = zeros(DType::boolean, {2, 2, kQueries});
  const Tensor k_flags = zeros(DType::boolean, {2, 2, kKeys});
  const Tensor layout = zeros(DType::boolean, {2, 2, 66, 66});
  const Tensor mask = zeros(DType::boolean, {2, 2, kQueries, kKeys});
  const Tensor padding = zeros(DType::boolean, {kKeys});
  using namespace patterns;
  for (const Pattern& rule :
       {prefix(lengths), dilated(64, 2, lengths), packed(offsets), ragged(offsets, other_offsets),
        patterns::padding(flags), global_tokens(flags), documents(ids), intervals(q_ids, ends),
        buckets(q_ids, k_ids), keep(q_flags, k_flags), blocks(layout, 32), from_mask(mask)}) {
    SCOPED_TRACE(static_cast<int>(rule.nodes()[0].kind));
    PlanCache plans;
    const auto built_after_a_call = [&] {
      density(rule & patterns::padding(padding), kQueries, kKeys, 2, 2, {.plans = &plans});
      return plans.info().built;
    };
    std::int64_t expected = built_after_a_call();
    for (const View& view : rule.nodes()[0].views) {
      for (int last = 0; view && last < 2; ++last) {
        change(view, last == 1);
        EXPECT_EQ(built_after_a_call(), ++expected);
        EXPECT_EQ(built_after_a_call(), expected);
      }
    }
  }
}

TEST(PlanCache, HoldsNoMoreThanItsLimitsAndDropsTheOldest) {
  PlanCache plans;
  const Tensor flags(DType::boolean, {2, kKeys});
  const auto call = [&](int hidden_key) {
    with_padding(flags, hidden_key).infer({.plans = &plans});
    return plans.info().built;
  };
  for (int key = 0; key < 70; ++key) call(key);
  EXPECT_EQ(plans.info().plans, PlanCache::kMaxPlans);
  EXPECT_EQ(call(10), 70);
  plans.set_max_bytes(plans.info().bytes / PlanCache::kMaxPlans * 2);
  EXPECT_EQ(plans.info().plans, 2);
  EXPECT_EQ(call(10) + call(69), 140);
  EXPECT_EQ(call(68), 71);
  EXPECT_LE(plans.info().bytes, plans.max_bytes());

  plans.set_max_bytes(plans.info().bytes / 2 - 1);
  EXPECT_EQ(call(68), 72);
  EXPECT_EQ(plans.info().bytes, 0);
}

TEST(PlanCache, APlanIsReleasedWithTheLastOfItsTensors) {
  PlanCache plans;
  const Tensor flags(DType::boolean, {2, kKeys});
  const Tensor lengths(DType::i32, {2}, {100, 200});
  Instance instance = with_padding(flags, 5);
  instance.visibility.pattern = instance.visibility.pattern & patterns::prefix(lengths);
  instance.infer({.plans = &plans});
  plans.release(lengths.view().data, 8);
  EXPECT_EQ(plans.info().plans, 1);
  plans.release(flags.view().data, flags.size());
  EXPECT_EQ(plans.info().plans, 0);
}

TEST(PlanCache, KeepsNothingThatIsQuickerToPlanAgain) {
  PlanCache plans;
  Instance dense({.queries = 600, .keys = 1000, .width = 1, .value_width = 1});
  dense.mask = Tensor(DType::boolean, {2, 1, 600, 1000}).fill([](const Index&) { return 1; });
  dense.infer({.plans = &plans});
  Instance({.pattern = "padding"}).infer({.plans = &plans});
  Instance(long_case("window")).infer({.plans = &plans});
  EXPECT_EQ(plans.info().built, 2);
  EXPECT_EQ(plans.info().plans, 0);
}

TEST(Threads, ShareAPlanCacheThatKeepsDroppingPlans) {
  PlanCache plans;
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&plans, thread] {
      const Instance instance(long_case("buckets", thread % 2));
      const auto expected = trained(instance, nullptr);
      for (int round = 0; round < 20; ++round) {
        EXPECT_EQ(trained(instance, &plans), expected);
        if (thread == 0) plans.set_max_bytes(round % 2 * PlanCache::kDefaultMaxBytes);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(plans.info().built + plans.info().reused, 4 * 20 * 2);
}

}  // namespace
}  // namespace attention_grid::test
