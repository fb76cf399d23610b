// Keys and values in int8, and the widest heads.
#include <stdexcept>

#include "attention_grid/paged.h"
#include "attention_grid/quantize.h"
#include "support/compare.h"

namespace attention_grid::test {
namespace {

struct Rounded {
  Rounded(const Case& c, const Instance& instance)
      : k8(DType::i8, {c.batch, c.kv_heads, c.keys, int8_key_width(c.width)}),
        v8(DType::i8, {c.batch, c.kv_heads, c.keys, int8_value_width(c.value_width)},
           Layout::heads_inside),
        k(c.dtype, instance.k.shape()),
        v(c.dtype, instance.v.shape(), Layout::stepped) {
    quantize_kv({instance.k, instance.v}, {k8, v8}, test_context());
    dequantize_kv({k8, v8}, {k, v}, test_context());
    synchronize();
  }

  Tensor k8, v8, k, v;
};

TEST(Int8, AttentionReadsWhatTheRowsStandFor) {
  const int widths[] = {8, 24, 64, 88};
  for (int n = 0; n < 12; ++n) {
    const Case c{.seed = static_cast<std::uint64_t>(n),
                 .dtype = n % 3 == 0 ? DType::bf16 : DType::f32,
                 .heads = 2 + n / 3 * 2,
                 .queries = n % 5 == 4 ? 40 : 1,
                 .keys = 210,
                 .width = widths[n % 4],
                 .value_width = widths[n / 3],
                 .options = n % 2 == 0 ? "causal" : "mask softcap"};
    const Instance instance(c);
    const Rounded rows(c, instance);
    EXPECT_TRUE(holds(rows.k, instance.k.values(), 0.05)) << c;
    EXPECT_TRUE(holds(rows.v, instance.v.values(), 0.05)) << c;
    EXPECT_TRUE(rows.v.gaps_are_untouched());

    const Tensor table =
        Tensor(DType::i32, {c.batch, 1}).fill([](const Index& at) { return at[2]; });
    for_each_kernel_set([&] {
      const Shape shape = {c.batch, c.heads, c.queries, c.value_width};
      const Tensor expected(c.dtype, shape), out(c.dtype, shape), paged(c.dtype, shape);
      AttentionInputs inputs = instance.inputs();
      inputs.k = rows.k;
      inputs.v = rows.v;
      attention(inputs, {expected, {}, {}}, test_context());
      inputs.k = rows.k8;
      inputs.v = rows.v8;
      attention(inputs, {out, {}, {}}, test_context());
      paged_attention(inputs, {table, {}, {}, {}}, {paged, {}, {}}, test_context());
      synchronize();
      const double tolerance = 5e-4 + 8 * unit_roundoff(c.dtype);
      EXPECT_TRUE(holds(out, expected.values(), tolerance)) << c;
      EXPECT_TRUE(holds(paged, expected.values(), tolerance)) << c;
    });
  }
}

TEST(WideHeads, RunOnTheCpuAndAreRefusedOnCuda) {
  for (const int queries : {1, 20}) {
    const Case c{.heads = 2, .queries = queries, .keys = 40, .width = 1024, .value_width = 1000};
    if (test_device().kind == DeviceKind::cpu) {
      EXPECT_TRUE(matches_reference(c));
    } else {
      EXPECT_THROW(Instance(c).infer(), std::invalid_argument);
    }
  }
}

}  // namespace
}  // namespace attention_grid::test
