#include "attention_grid/sparse.h"

#include "ops/schemas/schema.h"

namespace attention_grid::schema {
namespace {

/// [B, N, H], with the B and H of `x`.
Shape labels(const Input& x, const Size& length) { return {DType::i64, {x[0], length, x[2]}}; }

const Definition kBuckets("lsh_buckets", [](Op& op) {
  View projections, ids;
  std::int64_t buckets = 1;
  const Input x = op.input("projections", projections, 4);
  op.size_option("buckets", buckets);
  op.result("ids", ids, labels(x, x[1]));
  op.run([&](const Context& context) { lsh_buckets(projections, buckets, ids, context); });
});

const Definition kCompaction("compaction_index", [](Op& op) {
  View keep, index, counts;
  const Input x = op.input("keep", keep, 3);
  op.result("index", index, labels(x, x[1]));
  op.result("counts", counts, {DType::i64, {x[0], x[2]}});
  op.run([&](const Context& context) { compaction_index(keep, index, counts, context); });
});

const Definition kPad("pad_index", [](Op& op) {
  View index, counts, out;
  std::int64_t pad = -1;
  const Input x = op.input("index", index, 3);
  op.input("counts", counts, 2);
  op.option("pad", pad);
  op.result("out", out, labels(x, x[1]));
  op.run([&](const Context& context) { pad_index(index, counts, pad, out, context); });
});

const Definition kSort("sort_buckets", [](Op& op) {
  View ids, sorted, index;
  const Input x = op.input("ids", ids, 3);
  op.result("sorted_ids", sorted, labels(x, x[1]));
  op.result("index", index, labels(x, x[1]));
  op.run([&](const Context& context) { sort_buckets(ids, sorted, index, context); });
});

const Definition kMergePositions("merge_positions", [](Op& op) {
  View queries, keys;
  bool keys_first = false;
  Timeline out;
  const Input q = op.input("q_positions", queries, 3);
  const Input k = op.input("k_positions", keys, 3);
  op.option("keys_first", keys_first);
  op.result("queries", out.queries, labels(q, q[1] + k[1]));
  op.result("keys", out.keys, labels(q, q[1] + k[1]));
  op.result("slots", out.slots, labels(q, q[1]));
  op.run([&](const Context& context) { merge_positions(queries, keys, keys_first, out, context); });
});

const Definition kGather("gather_tokens", [](Op& op) {
  View tokens, index, out, grad_x, grad_out;
  const Input x = op.input("x", tokens, grad_x, 4);
  const Input chosen = op.input("index", index, 3);
  op.result("out", out, grad_out, {x.dtype(), {x[0], chosen[1], x[2], x[3]}}, kUnsaved);
  op.run([&](const Context& context) { gather_tokens(tokens, index, out, context); },
         [&](const Context& context) { gather_tokens_backward(index, grad_out, grad_x, context); });
});

}  // namespace
}  // namespace attention_grid::schema
