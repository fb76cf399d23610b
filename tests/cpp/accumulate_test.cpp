#include "attention_grid/accumulate.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/compare.h"

namespace attention_grid::test {
namespace {

Tensor sums_like(const Tensor& like, Layout layout = Layout::contiguous) {
  return like ? Tensor(accumulator_dtype(like.view().dtype), like.shape(), layout) : Tensor();
}

// The keys are dealt into `sets` by the rule `padding`, and the sinks count in the first.
Results train_in_sets(const Instance& instance, int sets, bool repeats_sinks = false) {
  const Case& c = instance.c;
  const DType accumulator = accumulator_dtype(c.dtype);
  const Tensor silent = Tensor(accumulator, {c.heads}).fill([](const Index&) { return -INFINITY; });
  const auto for_each_set = [&](bool silences, const auto& visit) {
    for (int set = 0; set < sets; ++set) {
      const Tensor flags = Tensor(DType::boolean, {1, c.keys}).fill([&](const Index& at) {
        return at[3] / 7 % sets == set;
      });
      AttentionInputs inputs = instance.inputs();
      inputs.pattern = inputs.pattern & patterns::padding(flags);
      if (silences && set > 0 && inputs.sinks) inputs.sinks = silent;
      visit(inputs, set == 0);
      synchronize();
    }
  };
  Results r{sums_like(instance.out_gradient, Layout::heads_inside),
            Tensor(accumulator, {c.batch, c.heads, c.queries}),
            Tensor(accumulator, {c.batch, c.heads, c.queries, 2}),
            sums_like(instance.q),
            sums_like(instance.k, Layout::transposed),
            sums_like(instance.v),
            sums_like(instance.bias),
            sums_like(instance.relative_bias),
            sums_like(instance.sinks)};
  for_each_set(true, [&](const AttentionInputs& inputs, bool first) {
    attention_accumulate(inputs, {r.out, r.lse, r.stats}, first, test_context());
  });
  const Tensor rounded(c.dtype, r.out.shape(), r.out.values());
  for_each_set(!repeats_sinks, [&](const AttentionInputs& inputs, bool first) {
    attention_accumulate_backward(
        inputs, {rounded, {}, r.stats},
        {instance.out_gradient, {}, r.q, r.k, r.v, r.bias, r.relative_bias, r.sinks}, first,
        test_context(), repeats_sinks);
  });
  return r;
}

TEST(Accumulate, SetsOfKeysGiveTheWhole) {
  const char* options[] = {"causal", "sinks softcap dropout", "bias relative_bias alibi strided"};
  std::uint64_t seed = 0;
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    for (const char* option : options) {
      const Instance instance(
          {.seed = ++seed, .dtype = dtype, .kv_heads = 1, .queries = 40, .options = option});
      EXPECT_TRUE(matches_reference(instance, [&] { return train_in_sets(instance, 3); }));
      if (!instance.sinks) continue;
      EXPECT_TRUE(matches_reference(instance, [&] { return train_in_sets(instance, 3, true); }));
    }
  }
}

TEST(Accumulate, KeepsTheSumBesideAHugeMaximum) {
  Instance ramp({.batch = 1,
                 .heads = 1,
                 .kv_heads = 1,
                 .queries = 1,
                 .keys = 10,
                 .width = 1,
                 .value_width = 1});
  ramp.q.fill([](const Index&) { return 1e15; });
  ramp.k.fill([](const Index&) { return -1e15; });
  ramp.v.fill([](const Index& at) { return at[2]; });
  ramp.out_gradient.fill([](const Index&) { return 1; });
  const Results results = train_in_sets(ramp, 3);
  EXPECT_TRUE(holds(results.out, {4.5}));
  EXPECT_TRUE(holds(results.v, std::vector(10, 0.1)));
}

TEST(Accumulate, RefusesNarrowSumsAndMissingStats) {
  const Instance instance({.dtype = DType::bf16});
  const Results narrow = instance.train();
  const Tensor wide = sums_like(narrow.out);
  EXPECT_THROW(attention_accumulate(instance.inputs(), {narrow.out, {}, narrow.stats}, true),
               std::invalid_argument);
  EXPECT_THROW(attention_accumulate(instance.inputs(), {wide, {}, {}}, true),
               std::invalid_argument);
  EXPECT_THROW(attention_accumulate_backward(
                   instance.inputs(), {narrow.out, {}, narrow.stats},
                   {instance.out_gradient, {}, narrow.q, narrow.k, narrow.v, {}, {}, {}}, true),
               std::invalid_argument);
}

}  // namespace
}  // namespace attention_grid::test
