#include "every_op.h"

#include "attention_grid/attention_grid.h"

namespace attention_grid::test {
namespace {

constexpr std::int64_t kHeads = 2;
constexpr std::int64_t kLength = 24;
constexpr std::int64_t kWidth = 16;

Shape rows(std::int64_t batch, std::int64_t width = kWidth) {
  return {batch, kHeads, kLength, width};
}

AttentionInputs qkv(Supplier& s, std::int64_t batch) {
  return {s.halves(rows(batch)), s.halves(rows(batch)), s.halves(rows(batch))};
}

void train(Supplier& s, const AttentionInputs& in, const Context& context) {
  const std::int64_t batch = in.q.shape[0];
  const AttentionOutputs out{s.like(in.q), s.result(DType::f32, {batch, kHeads, kLength}),
                             s.result(DType::f32, rows(batch, 2))};
  attention(in, out, context);
  AttentionGradients gradients{s.halves(rows(batch)), {}, s.like(in.q), s.like(in.k), s.like(in.v)};
  if (in.bias) gradients.bias = s.like(in.bias);
  if (in.sinks) gradients.sinks = s.like(in.sinks);
  attention_backward(in, out, gradients, context);
}

void with_modifiers(Supplier& s, std::int64_t batch, const Context& context) {
  AttentionInputs in = qkv(s, batch);
  in.bias = s.floats(rows(batch, kLength));
  in.sinks = s.floats({kHeads});
  in.kv_lengths = s.integers({batch}, kLength);
  in.dropout = 0.2;
  in.seed = s.integers({1}, 100);
  train(s, in, context);
}

void with_patterns(Supplier& s, std::int64_t batch, const Context& context) {
  AttentionInputs in = qkv(s, batch);
  const View ids = s.integers({batch, kHeads, kLength}, 2);
  in.pattern = patterns::buckets(ids, ids) & patterns::documents(s.integers({batch, kLength}, 2));
  in.mask = s.flags(rows(batch, kLength));
  train(s, in, context);
  attention_weights(in, s.result(DType::f32, rows(batch, kLength)), context);
}

void in_branches(Supplier& s, std::int64_t batch, const Context& context) {
  AttentionInputs in = qkv(s, batch);
  in.pattern = patterns::dilated(Shape{4, 12}, Shape{1, 2}, s.integers({batch}, 3));
  train(s, in, context);
}

void accumulated(Supplier& s, std::int64_t batch, const Context& context) {
  const AttentionInputs in = qkv(s, batch);
  const auto sums = [&] { return s.result(DType::f32, rows(batch)); };
  const View stats = s.result(DType::f32, rows(batch, 2));
  attention_accumulate(in, {sums(), {}, stats}, false, context);
  attention_accumulate_backward(in, {s.halves(rows(batch)), {}, stats},
                                {s.halves(rows(batch)), {}, sums(), sums(), sums()}, false,
                                context);
}

void paged(Supplier& s, std::int64_t batch, const Context& context) {
  AttentionInputs in = qkv(s, batch);
  in.q = s.halves({batch, kHeads, 1, kWidth});
  in.kv_lengths = s.integers({batch}, kLength);
  paged_attention(in, {.new_k = s.halves({batch, kHeads, 1, kWidth}), .new_v = in.q},
                  {s.like(in.q)}, context);
  paged_attention(in, {s.integers({batch, 3}, batch)}, {s.like(in.q)}, context);
}

void merged(Supplier& s, std::int64_t batch, const Context& context) {
  const auto part = [&] {
    return AttentionPart{s.halves(rows(batch)), s.floats({batch, kHeads, kLength})};
  };
  const AttentionPart parts[] = {part(), part()};
  const auto result = [&] { return AttentionPart{s.like(parts[0].out), s.like(parts[0].lse)}; };
  merge_attention(parts, result(), context);
  const AttentionPart gradients[] = {result(), result()};
  merge_attention_backward(parts, part(), gradients, context);
}

void rotated(Supplier& s, std::int64_t batch, const Context& context) {
  const Rotary rotary{s.integers({batch, kLength}, 1000)};
  const View x = s.halves(rows(batch));
  rotary_embedding(rotary, x, s.like(x), context);
  rotary_embedding_backward(rotary, x, s.like(x), context);
  Rotary tables{s.integers({batch, kLength}, 30)};
  tables.cosines = tables.sines = s.floats({30, kWidth / 2});
  rotary_embedding(tables, x, s.like(x), context);
}

template <bool kRetrieves>
void landmarks(Supplier& s, std::int64_t batch, const Context& context) {
  const AttentionInputs x = qkv(s, batch);
  LandmarkInputs in{x.q, x.k, x.v, s.flags({batch, kLength}), s.flags({batch, kLength})};
  if (kRetrieves) in.top_k = 2;
  const LandmarkOutputs out{s.like(x.q), s.result(DType::f32, rows(batch, 2))};
  landmark_attention(in, out, context);
  landmark_attention_backward(
      in, out, {s.halves(rows(batch)), s.like(x.q), s.like(x.k), s.like(x.v)}, context);
}

template <bool kCausal>
void hierarchical(Supplier& s, std::int64_t batch, const Context& context) {
  const AttentionInputs x = qkv(s, batch);
  const HierarchicalInputs in{x.q, x.k, x.v, s.flags({batch, kLength}), 4, kCausal};
  const Shape stats = kCausal ? rows(batch, 2) : Shape{batch, kHeads, 2 * kLength + 512, 4};
  const HierarchicalOutputs out{s.like(x.q), s.result(DType::f32, stats)};
  hierarchical_attention(in, out, context);
  hierarchical_attention_backward(
      in, out, {s.halves(rows(batch)), s.like(x.q), s.like(x.k), s.like(x.v)}, context);
}

template <bool kKernel>
void attention_free(Supplier& s, std::int64_t batch, const Context& context) {
  const Shape tokens{batch, kLength, kWidth};
  AftInputs in{s.halves(tokens), s.halves({batch, kLength, kKernel ? kHeads : kWidth}),
               s.halves(tokens)};
  View& weights = kKernel ? in.kernel : in.band;
  weights = s.floats(kKernel ? Shape{kHeads, 5} : Shape{batch, kLength, 5});
  in.key_mask = s.flags({batch, kLength});
  in.causal = true;
  const AftOutputs out{s.like(in.q), s.result(DType::f32, {batch, 2, kLength, kWidth})};
  aft(in, out, context);
  aft_backward(in, out,
               {s.halves(tokens), s.like(in.q), s.like(in.k), s.like(in.v), s.like(weights)},
               context);
  if (!kKernel) aft_decode(in, {}, s.like(in.q), s.result(DType::f32, {batch, 9, kWidth}), context);
}

void recurrent(Supplier& s, std::int64_t batch, const Context& context) {
  const Shape keys{batch, 1, 3, kWidth};
  const Shape gates{batch, kHeads, 3};
  const Shape values{batch, kHeads, 3, kWidth};
  const LinearInputs in{s.halves(keys),     s.halves(keys),
                        s.halves(values),   s.floats(gates),
                        s.floats(gates),    s.floats({batch, kHeads, kWidth, kWidth}),
                        s.flags({batch, 3})};
  linear_attention(in, {s.like(in.v), s.like(in.state)}, context);
  linear_attention_backward(in, {s.halves(values)},
                            {s.like(in.q), s.like(in.k), s.like(in.v), s.like(in.decay),
                             s.like(in.beta), s.like(in.state)},
                            context);
  const Shape tokens{batch, kLength, kWidth};
  const ConvolutionInputs taps{s.halves(tokens), s.floats({kWidth, 4}), s.floats({kWidth}),
                               s.halves({batch, 3, kWidth}), s.flags({batch, kLength})};
  causal_conv1d(taps, {s.like(taps.x), s.like(taps.state)}, context);
  causal_conv1d_backward(
      taps, {s.halves(tokens)},
      {s.like(taps.x), s.like(taps.weight), s.like(taps.bias), s.like(taps.state)}, context);
}

void routed(Supplier& s, std::int64_t batch, const Context& context) {
  const SoftTopK in{s.floats({batch, kLength}), s.flags({batch, kLength}), 3};
  soft_top_k(in, s.like(in.scores), context);
  soft_top_k_backward(in, s.floats({batch, kLength}), s.like(in.scores), context);
  const Router router{in, 4, 8, kLength};
  const Shape ranks{batch, 4, 4};
  route(router,
        {s.result(DType::f32, ranks), s.result(DType::i64, ranks),
         s.result(DType::i64, {batch, kLength})},
        context);
  route_backward(router, s.floats(ranks), s.like(in.scores), context);
}

void indexed(Supplier& s, std::int64_t batch, const Context& context) {
  top_keys({s.halves({batch, kHeads, kLength, kWidth}), s.halves({batch, kLength, kWidth}),
            s.floats({batch, kHeads, kLength}), s.flags({batch, kLength})},
           s.result(DType::i32, {batch, kLength, 4}), context);
}

void reordered(Supplier& s, std::int64_t batch, const Context& context) {
  const Shape labels{batch, kLength, kHeads};
  const View x = s.halves({batch, kLength, kHeads, kWidth});
  const View index = s.integers(labels, kLength);
  const View counts = s.result(DType::i64, {batch, kHeads});
  lsh_buckets(x, 2 * kWidth, s.like(index), context);
  compaction_index(s.flags(labels), s.like(index), counts, context);
  pad_index(index, counts, -1, s.like(index), context);
  sort_buckets(index, s.like(index), s.like(index), context);
  gather_tokens(x, index, s.like(x), context);
  gather_tokens_backward(index, x, s.like(x), context);
  const Shape both{batch, 2 * kLength, kHeads};
  merge_positions(index, index, true,
                  {s.result(DType::i64, both), s.result(DType::i64, both), s.like(index)}, context);
}

void losses(Supplier& s, std::int64_t batch, const Context& context) {
  const View logits = s.halves({batch, kLength});
  cross_entropy({logits, s.integers({batch}, kLength), s.floats({batch})},
                {s.result(DType::f32, {batch}), s.like(logits), s.result(DType::i64, {batch})},
                context);
  log_softmax(logits, s.like(logits), context);
  log_softmax_backward(logits, logits, s.like(logits), context);
}

}  // namespace

const std::vector<Op>& every_op() {
  static const std::vector<Op> ops = {
      {"plain", [](Supplier& s, std::int64_t b, const Context& c) { train(s, qkv(s, b), c); }},
      {"modifiers", with_modifiers},
      {"patterns", with_patterns},
      {"branches", in_branches},
      {"accumulate", accumulated},
      {"paged", paged},
      {"merge", merged},
      {"rotary", rotated},
      {"landmark", landmarks<false>},
      {"landmark_top_k", landmarks<true>},
      {"hierarchical", hierarchical<false>},
      {"hierarchical_causal", hierarchical<true>},
      {"aft_band", attention_free<false>},
      {"aft_kernel", attention_free<true>},
      {"linear", recurrent},
      {"loss", losses},
      {"routing", routed},
      {"top_keys", indexed},
      {"sparse", reordered}};
  return ops;
}

}  // namespace attention_grid::test
