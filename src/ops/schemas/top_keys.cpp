#include "attention_grid/top_keys.h"

#include "core/check.h"
#include "ops/schemas/schema.h"
#include "plan/plan.h"

namespace attention_grid::schema {
namespace {

const Definition kTopKeys("top_keys", [](Op& op) {
  TopKeysInputs in;
  View indices;
  std::int64_t top_k = 0;
  const Input q = op.input("q", in.q, 4);
  op.input("k", in.k, 3);
  op.input("weights", in.weights, 3, kWidened);
  op.input("key_mask", in.key_mask, 2, kOptional);
  const Size count = op.size_option("top_k", top_k);
  op.option("causal", in.causal);
  op.option("scale", in.scale);
  Checker("top_keys", {}).within("top_k", top_k, 0, kMaxLength);
  op.result("indices", indices, {DType::i32, {q[0], q[2], count}});
  op.run([&](const Context& context) { top_keys(in, indices, context); });
});

}  // namespace
}  // namespace attention_grid::schema
