#include "attention_grid/paged.h"

#include <stdexcept>

#include "support/compare.h"
#include "support/random.h"

namespace attention_grid::test {
namespace {

// Scatters an instance's keys and values over pages in falling order; all other slots hold NaN. The
// last `appended` of each sequence are left for the op to write.
void expect_same_as_contiguous(const Case& c, int page_size, Layout layout, int appended) {
  const Instance instance(c);
  const int width = c.keys / page_size;
  const int pages = 2 * c.batch * width;
  const auto length = [&](std::int64_t b) {
    return instance.kv_lengths ? static_cast<int>(instance.kv_lengths.get({0, 0, 0, b})) : c.keys;
  };
  const auto page = [&](std::int64_t b, std::int64_t n) {
    return pages - 1 - 2 * (n * c.batch + b);
  };
  const Tensor table = Tensor(DType::i32, {c.batch, width}).fill([&](const Index& at) {
    return at[3] * page_size < length(at[2]) ? static_cast<double>(page(at[2], at[3])) : -7;
  });
  const Tensor counts = Tensor(DType::i64, {c.batch}).fill([&](const Index& at) {
    return std::min(appended, length(at[3]));
  });
  const auto scatter = [&](const Tensor& x, int columns) {
    Tensor pool(c.dtype, {pages, c.kv_heads, page_size, columns}, layout);
    Tensor fresh(c.dtype, {c.batch, c.kv_heads, appended, columns});
    Tensor(DType::f32, x.shape()).fill([&](const Index& at) {
      const auto [b, h, j, column] = at;
      const std::int64_t row = j - (length(b) - appended);
      if (row < 0) pool.set({page(b, j / page_size), h, j % page_size, column}, x.get(at));
      if (row >= 0 && row < appended) fresh.set({b, h, row, column}, x.get(at));
      return 0;
    });
    return std::pair{pool, fresh};
  };

  for_each_kernel_set([&] {
    const auto [k, new_k] = scatter(instance.k, c.width);
    const auto [v, new_v] = scatter(instance.v, c.value_width);
    AttentionInputs inputs = instance.inputs();
    inputs.k = k;
    inputs.v = v;
    const Results expected = instance.infer();
    const Tensor out(c.dtype, expected.out.shape());
    paged_attention(inputs, {table, new_k, new_v, counts}, {out, {}, {}}, test_context());
    synchronize();
    EXPECT_TRUE(holds(out, expected.out.values(), 1e-5 + 8 * unit_roundoff(c.dtype))) << c;
    EXPECT_TRUE(k.gaps_are_untouched());
  });
}

TEST(Paged, EqualsAttentionOnContiguousKeys) {
  const char* options[] = {"causal", "kv_lengths causal", "kv_lengths softcap sinks",
                           "mask",   "alibi kv_lengths",  "bias dropout"};
  const Layout layouts[] = {Layout::contiguous, Layout::heads_inside, Layout::transposed,
                            Layout::reversed};
  const char* rules[] = {"", "window", "padding", "buckets", ""};
  Random random(1);
  for (int n = 0; n < 24; ++n) {
    Case c{.seed = static_cast<std::uint64_t>(n),
           .dtype = n % 5 < 2 ? DType::f32 : DType::bf16,
           .heads = 4,
           .queries = n % 7 == 3 ? 70 : static_cast<int>(random.between(1, 4)),
           .keys = 144,
           .width = n % 11 == 10 ? 13 : 32,
           .options = options[n % 6],
           .pattern = rules[n % 5]};
    const int page_sizes[] = {1, 16, 48, 144};
    expect_same_as_contiguous(c, page_sizes[random.between(0, 3)], layouts[n / 6], n % 4);
  }
}

TEST(Paged, AWrongPageIsRefusedOrGuarded) {
  const Tensor q(DType::f32, {1, 1, 1, 1}, {0});
  const Tensor pages(DType::f32, {2, 1, 1, 1}, {1, 3});
  const Tensor fresh(DType::f32, {1, 1, 1, 1}, {9});
  const Tensor table(DType::i64, {1, 2}, {0, 1e12});
  const Tensor out(DType::f32, {1, 1, 1, 1});
  AttentionInputs inputs;
  inputs.q = q;
  inputs.k = inputs.v = pages;
  const auto run = [&] {
    paged_attention(inputs, {table, fresh, fresh, {}}, {out, {}, {}}, test_context());
    synchronize();
  };
  if (test_device().kind == DeviceKind::cpu) {
    EXPECT_THROW(run(), std::invalid_argument);
  } else {
    run();
    EXPECT_TRUE(holds(out, {2}));
  }
  EXPECT_TRUE(holds(pages, {1, 3}));
}

// With q = k = 0 and v[j] = j, an output is the mean index of the keys that its row sees.
TEST(Ragged, AlignsEachSequenceAtItsLastKey) {
  const auto zeros = [](std::int64_t rows) {
    return Tensor(DType::f32, {1, 1, rows, 1}, std::vector<double>(rows));
  };
  const Tensor q = zeros(6);
  const Tensor k = zeros(7);
  const Tensor v(DType::f32, {1, 1, 7, 1}, {0, 1, 2, 3, 4, 5, 6});
  const Tensor q_offsets(DType::i32, {4}, {0, 2, 2, 5});
  const Tensor k_offsets(DType::i64, {4}, {0, 4, 5, 7});
  const Tensor out(DType::f32, {1, 1, 6, 1});
  const auto run = [&](const Pattern& pattern) -> const Tensor& {
    AttentionInputs inputs;
    inputs.q = q;
    inputs.k = k;
    inputs.v = v;
    inputs.pattern = pattern;
    attention(inputs, {out, {}, {}}, test_context());
    synchronize();
    return out;
  };
  EXPECT_TRUE(holds(run(patterns::ragged(q_offsets, k_offsets)), {1.5, 1.5, 5.5, 5.5, 5.5, 0}));
  EXPECT_TRUE(holds(run(patterns::ragged(q_offsets, k_offsets, 9, 0)), {1, 1.5, 0, 5, 5.5, 0}));
  EXPECT_TRUE(holds(run(patterns::ragged(q_offsets, k_offsets, 0, 1)), {2.5, 3, 5, 5.5, 6, 0}));
}

}  // namespace
}  // namespace attention_grid::test
