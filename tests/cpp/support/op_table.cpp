// A backward function gets random numbers for what the forward pass would have saved.
#include "support/op_table.h"

#include <algorithm>

#include "attention_grid/attention_grid.h"

namespace attention_grid::test {
namespace {

constexpr DType kBool = DType::boolean;
constexpr DType kInt = DType::i32;
constexpr DType kLong = DType::i64;

/// Calls `function(arguments..., context)`. Braces make the arguments be drawn in order.
template <class... Values>
struct Bound {
  explicit Bound(auto function, Values... values)
      : call([=](const Context& context) { function(values..., context); }) {}
  operator BoundCall() const { return call; }  // NOLINT(google-explicit-constructor)
  BoundCall call;
};
template <class Function, class... Values>
Bound(Function, Values...) -> Bound<Values...>;

struct Shapes {
  explicit Shapes(const AxisSizes& s)
      : q{s.b, s.h, s.n, s.d},
        k{s.b, s.g, s.m, s.d},
        v{s.b, s.g, s.m, s.e},
        out{s.b, s.h, s.n, s.e},
        lse{s.b, s.h, s.n},
        stats{s.b, s.h, s.n, 2},
        pairs{s.b, s.h, s.n, s.m},
        keys{s.b, s.m},
        channels{s.b, s.m, s.d},
        tokens{s.b, s.m, s.h, s.d},
        labels{s.b, s.m, s.h} {}

  Shape q, k, v, out, lse, stats, pairs, keys, channels, tokens, labels;
};

template <class Inputs>
Inputs draw_qkv(Arguments& a, const Shapes& s, bool with_v = true) {
  Inputs in;
  in.q = a.input("q", a.dtype, s.q);
  in.k = a.input("k", a.dtype, s.k);
  if (with_v) in.v = a.input("v", a.dtype, s.v);
  in.scale = a.number("scale", 0.5);
  return in;
}

template <class Gradients>
Gradients draw_gradients(Arguments& a, const Shapes& s) {
  Gradients g;
  g.out = a.input("out", a.dtype, s.out);
  g.q = a.output("q", a.dtype, s.q);
  g.k = a.output("k", a.dtype, s.k);
  g.v = a.output("v", a.dtype, s.v);
  return g;
}

AttentionInputs draw_logits(Arguments& a, const Shapes& s, bool with_v) {
  auto in = draw_qkv<AttentionInputs>(a, s, with_v);
  in.causal = true;
  in.softcap = a.number("softcap", 3);
  in.mask = a.input("mask", kBool, s.pairs);
  in.kv_lengths = a.input("kv_lengths", kInt, {a.sizes.b}, a.sizes.m);
  in.bias = a.input("bias", a.dtype, s.pairs);
  in.relative_bias = a.input("relative_bias", a.wide, {a.sizes.h, 5});
  in.alibi_slopes = a.input("alibi_slopes", a.wide, {a.sizes.h});
  in.sinks = a.input("sinks", a.wide, {a.sizes.h});
  if (!with_v) return in;
  in.dropout = a.number("dropout", 0.25);
  in.seed = a.input("seed", kLong, {1}, 99);
  return in;
}

void draw_bias_gradients(Arguments& a, const Shapes& s, AttentionGradients& g) {
  g.bias = a.output("bias", a.wide, s.pairs);
  g.relative_bias = a.output("relative_bias", a.wide, {a.sizes.h, 5});
  g.sinks = a.output("sinks", a.wide, {a.sizes.h});
}

/// Patterns are made inside the call, since that may throw too.
using Rules = std::function<Pattern()>;

Rules draw_intervals(Arguments& a, const Shapes& s) {
  const AxisSizes& z = a.sizes;
  const View lengths = a.input("lengths", kLong, {z.b}, z.m);
  const View is_global = a.input("is_global", kBool, s.keys);
  const View offsets = a.rising("offsets", {3}, z.m / 2);
  const View q_offsets = a.rising("q_offsets", {3}, z.n / 2);
  const View k_offsets = a.rising("k_offsets", {3}, z.m / 2);
  const View begin = a.input("begin", kLong, s.lse, 2);
  const View end = a.input("end", kInt, s.lse, 2 * z.m);
  const int64_t numbers[] = {a.integer("left", 3), a.integer("right", 1), a.integer("left", 4),
                             a.integer("right", 2), a.integer("length", 9)};
  return [=] {
    using namespace patterns;
    return (window(numbers[0], numbers[1]) | prefix(lengths) | global_tokens(is_global)) &
           packed(offsets) & ragged(q_offsets, k_offsets, numbers[2], numbers[3]) &
           prefix(numbers[4]) & intervals(begin, end);
  };
}

Rules draw_groups(Arguments& a, const Shapes& s) {
  const AxisSizes& z = a.sizes;
  const View key_mask = a.input("key_mask", kBool, s.keys);
  const View ids = a.input("ids", kLong, s.keys, 1);
  const View q_ids = a.input("q_ids", kLong, s.lse, 1);
  const View k_ids = a.input("k_ids", kInt, {z.b, z.h, z.m}, 1);
  const View q_keep = a.input("q_keep", kBool, s.lse);
  const View k_keep = a.input("k_keep", kBool, {z.b, z.h, z.m});
  const View origins = a.input("origins", kLong, {z.b}, 2);
  const View layout = a.input("layout", kBool, {z.m / 4 + 1, z.m / 4 + 1});
  const int64_t block_size = a.integer("block_size", 4);
  const std::vector<int64_t> segments = {a.integer("segment_size", 8), 1000};
  const std::vector<int64_t> rates = {a.integer("rate", 2), 1};
  return [=] {
    using namespace patterns;
    return padding(key_mask) & documents(ids) & buckets(q_ids, k_ids) & keep(q_keep, k_keep) &
           dilated(segments, rates, origins) & blocks(layout, block_size);
  };
}

template <int64_t kBlockSize>
Rules draw_selection(Arguments& a, const Shapes& /*shapes*/) {
  const AxisSizes& z = a.sizes;
  const View indices = a.input("indices", kInt, {z.b, z.h, z.n, 3}, (z.m - 1) / kBlockSize);
  const int64_t block_size = a.integer("block_size", kBlockSize);
  return [=] { return patterns::selected(indices, block_size); };
}

template <Rules (*kDraw)(Arguments&, const Shapes&)>
BoundCall under_rules(Arguments& a) {
  const Shapes s(a.sizes);
  auto in = draw_qkv<AttentionInputs>(a, s);
  const Rules rules = kDraw(a, s);
  const View out = a.output("out", a.dtype, s.out);
  return [=](const Context& context) mutable {
    in.pattern = rules();
    attention(in, {out, {}, {}}, context);
  };
}

template <Rules (*kDraw)(Arguments&, const Shapes&)>
BoundCall dense_form(Arguments& a) {
  const Shapes s(a.sizes);
  const Rules rules = kDraw(a, s);
  const View visible = a.output("visible", DType::f32, s.pairs);
  return [=](const Context& context) { to_dense(rules(), visible, context); };
}

BoundCall paged(Arguments& a) {
  const AxisSizes& z = a.sizes;
  const Shapes s(z);
  AttentionInputs in;
  in.q = a.input("q", a.dtype, s.q);
  in.k = a.updated("k", a.dtype, {2 * z.b, z.g, z.m, z.d});
  in.v = a.updated("v", a.dtype, {2 * z.b, z.g, z.m, z.e});
  in.kv_lengths = a.rising("kv_lengths", {z.b}, z.m / std::max<int64_t>(z.b, 1) * 2);
  in.softcap = a.number("softcap", 3);
  const Paging paging{a.rising("page_table", {z.b, 2}, 1),
                      a.input("new_k", a.dtype, {z.b, z.g, z.b, z.d}),
                      a.input("new_v", a.dtype, {z.b, z.g, z.b, z.e}),
                      a.rising("new_lengths", {z.b}, z.m >= z.b ? 1 : 0)};
  return Bound{
      paged_attention, in, paging,
      AttentionOutputs{a.output("out", a.dtype, s.out), a.output("lse", a.wide, s.lse), {}}};
}

template <bool kBackward>
BoundCall merge(Arguments& a) {
  const Shapes s(a.sizes);
  const auto part = [&](const char* out, const char* lse, bool written) {
    if (written) return AttentionPart{a.output(out, a.dtype, s.out), a.output(lse, a.wide, s.lse)};
    return AttentionPart{a.input(out, a.dtype, s.out), a.input(lse, a.wide, s.lse)};
  };
  const std::vector parts = {part("outputs", "lses", false), part("outputs", "lses", false)};
  const AttentionPart whole = part("out", "lse", !kBackward);
  if (!kBackward) return Bound{merge_attention, parts, whole};
  return Bound{merge_attention_backward, parts, whole,
               std::vector{part("outputs", "lses", true), part("outputs", "lses", true)}};
}

template <bool kCausal, bool kBackward>
BoundCall hierarchical(Arguments& a) {
  AxisSizes z = a.sizes;
  z.n = kCausal ? std::min(z.n, z.m) : z.m;
  const Shapes s(z);
  auto in = draw_qkv<HierarchicalInputs>(a, s);
  in.key_mask = a.input("key_mask", kBool, s.keys);
  in.block_size = a.integer("block_size", 2);
  in.causal = kCausal;
  const Shape stats = kCausal ? s.stats : Shape{z.b, z.h, 2 * z.n + 512, 4};
  if (!kBackward) {
    return Bound{
        hierarchical_attention, in,
        HierarchicalOutputs{a.output("out", a.dtype, s.out), a.opaque("stats", a.wide, stats)}};
  }
  return Bound{hierarchical_attention_backward, in,
               HierarchicalOutputs{a.input("out", a.dtype, s.out), a.input("stats", a.wide, stats)},
               draw_gradients<HierarchicalGradients>(a, s)};
}

template <bool kRetrieves, bool kBackward>
BoundCall landmark(Arguments& a) {
  const Shapes s(a.sizes);
  auto in = draw_qkv<LandmarkInputs>(a, s);
  if (!kRetrieves) in.is_mem = a.input("is_mem", kBool, s.keys);
  in.key_mask = a.input("key_mask", kBool, s.keys);
  in.block_size = a.integer("block_size", 3);
  if (kRetrieves) in.top_k = a.integer("top_k", 1);
  if (!kBackward) {
    return Bound{
        landmark_attention, in,
        LandmarkOutputs{a.output("out", a.dtype, s.out), a.output("stats", a.wide, s.stats)}};
  }
  return Bound{landmark_attention_backward, in,
               LandmarkOutputs{a.input("out", a.dtype, s.out), a.input("stats", a.wide, s.stats)},
               draw_gradients<LandmarkGradients>(a, s)};
}

enum class Form : std::uint8_t { full, local, image, decode };

template <Form kForm, bool kBackward>
BoundCall free_transformer(Arguments& a) {
  const AxisSizes& z = a.sizes;
  const Shape x = Shapes(z).channels;
  const Shape keys = kForm == Form::image ? Shape{z.b, z.m, 1} : x;
  const Shape weights = kForm == Form::full    ? Shape{z.m, z.m}
                        : kForm == Form::image ? Shape{1, 3, 3}
                                               : Shape{z.m, 3};
  AftInputs in;
  in.q = a.input("q", a.dtype, x);
  in.k = a.input("k", a.dtype, keys);
  in.v = a.input("v", a.dtype, x);
  in.key_mask = a.input("key_mask", kBool, {z.b, z.m});
  in.causal = kForm == Form::local || kForm == Form::decode;
  if (kForm == Form::full) in.bias = a.input("bias", a.wide, weights);
  if (in.causal) in.band = a.input("band", a.wide, weights);
  if (kForm == Form::image) in.kernel = a.input("kernel", a.wide, weights);
  if (kForm == Form::image) in.image_width = a.integer("image_width", z.m % 2 == 0 ? 2 : 1);
  if (kForm == Form::decode) {
    return Bound{aft_decode, in, a.input("state", a.wide, {z.b, 7, z.d}),
                 a.output("out", a.dtype, x), a.output("next_state", a.wide, {z.b, 7, z.d})};
  }
  const Shape stats = {z.b, 2, z.m, z.d};
  if (!kBackward) {
    return Bound{aft, in,
                 AftOutputs{a.output("out", a.dtype, x), a.output("stats", a.wide, stats)}};
  }
  return Bound{aft_backward, in,
               AftOutputs{a.input("out", a.dtype, x), a.input("stats", a.wide, stats)},
               AftGradients{a.input("out", a.dtype, x), a.output("q", a.dtype, x),
                            a.output("k", a.dtype, keys), a.output("v", a.dtype, x),
                            a.output("weights", a.wide, weights)}};
}

template <bool kPacked, bool kBackward>
BoundCall linear(Arguments& a) {
  const AxisSizes& z = a.sizes;
  const Shape keys = {z.b, z.g, z.m, z.d};
  const Shape values = {z.b, z.h, z.m, z.e};
  const Shape gates = {z.b, z.h, z.m};
  const Shape decay = kPacked ? Shape{z.b, z.h, z.m, z.d} : gates;
  const Shape states = {kPacked ? 2 * z.b : z.b, z.h, z.d, z.e};
  LinearInputs in;
  in.q = a.input("q", a.dtype, keys);
  in.k = a.input("k", a.dtype, keys);
  in.v = a.input("v", a.dtype, values);
  in.decay = a.input("decay", a.wide, decay);
  in.beta = a.input("beta", a.wide, gates);
  in.state = a.input("state", a.wide, states);
  if (kPacked) in.offsets = a.rising("offsets", {3}, z.m / 2);
  if (!kPacked) in.key_mask = a.input("key_mask", kBool, {z.b, z.m});
  in.scale = a.number("scale", 0.5);
  in.normalize_qk = true;
  if (!kBackward) {
    return Bound{
        linear_attention, in,
        RecurrentOutputs{a.output("out", a.dtype, values), a.output("state", a.wide, states)}};
  }
  return Bound{linear_attention_backward, in,
               RecurrentOutputs{a.input("out", a.dtype, values), a.input("state", a.wide, states)},
               LinearGradients{a.output("q", a.dtype, keys), a.output("k", a.dtype, keys),
                               a.output("v", a.dtype, values), a.output("decay", a.wide, decay),
                               a.output("beta", a.wide, gates), a.output("state", a.wide, states)}};
}

template <bool kBackward>
BoundCall convolution(Arguments& a) {
  const AxisSizes& z = a.sizes;
  const Shape x = Shapes(z).channels;
  const Shape states = {z.b, 2, z.d};
  ConvolutionInputs in;
  in.x = a.input("x", a.dtype, x);
  in.weight = a.input("weight", a.wide, {z.d, 3});
  in.bias = a.input("bias", a.wide, {z.d});
  in.state = a.input("state", a.dtype, states);
  in.key_mask = a.input("key_mask", kBool, {z.b, z.m});
  in.silu = true;
  if (!kBackward) {
    return Bound{causal_conv1d, in,
                 RecurrentOutputs{a.output("out", a.dtype, x), a.output("state", a.dtype, states)}};
  }
  return Bound{
      causal_conv1d_backward, in,
      RecurrentOutputs{a.input("out", a.dtype, x), a.input("state", a.dtype, states)},
      ConvolutionGradients{a.output("x", a.dtype, x), a.output("weight", a.wide, {z.d, 3}),
                           a.output("bias", a.wide, {z.d}), a.output("state", a.dtype, states)}};
}

template <auto kFunction, bool kByTables = false>
BoundCall rotary(Arguments& a) {
  const Shapes s(a.sizes);
  Rotary r;
  r.positions = a.input("positions", kLong, {a.sizes.b, a.sizes.n}, kByTables ? 9 : 999);
  r.offset = a.integer("offset", 5);
  if (kByTables) {
    r.cosines = a.input("cosines", a.dtype, {15, a.sizes.d / 2});
    r.sines = a.input("sines", a.dtype, {15, a.sizes.d / 2});
  } else {
    r.rotary_dim = a.integer("rotary_dim", a.sizes.d / 2 * 2);
    r.base = a.number("base", 100);
  }
  a.allow_in_place();
  return Bound{kFunction, r, a.input("x", a.dtype, s.q), a.output("out", a.dtype, s.q)};
}

SoftTopK draw_weighing(Arguments& a) {
  const Shape keys = Shapes(a.sizes).keys;
  return {a.input("scores", a.dtype, keys), a.input("mask", kBool, keys), a.number("k", 2),
          a.number("epsilon", 0.5)};
}

template <bool kBackward>
BoundCall routing(Arguments& a) {
  const AxisSizes& z = a.sizes;
  const Router router{draw_weighing(a), a.integer("take", 3), a.integer("run", 4),
                      a.integer("queries", z.m)};
  const Shape ranks = {z.b, (z.m + 6) / 4, 3};
  if (kBackward) {
    return Bound{route_backward, router, a.input("weights", a.dtype, ranks),
                 a.output("scores", a.dtype, {z.b, z.m})};
  }
  return Bound{route, router,
               Routes{a.output("weights", a.dtype, ranks), a.output("indices", kLong, ranks),
                      a.output("runs", kLong, {z.b, z.m})}};
}

/// Adds the shapes to a function of the arguments.
TableOp op(const char* name, BoundCall (*bind)(Arguments&, const Shapes&, const AxisSizes&)) {
  return {name, [bind](Arguments& a) { return bind(a, Shapes(a.sizes), a.sizes); }};
}

// The inner lambda keeps the default arguments that follow the context.
#define AG_OP(name, ...)                                                          \
  op(#name,                                                                       \
     [](Arguments& a, [[maybe_unused]] const Shapes& s,                           \
        [[maybe_unused]] const AxisSizes& z) -> BoundCall {                       \
       return Bound{[](const auto&... values) { name(values...); }, __VA_ARGS__}; \
     })

AttentionOutputs draw_saved(Arguments& a, const Shapes& s) {
  return {a.input("out", a.dtype, s.out), {}, a.input("stats", a.wide, s.stats)};
}

AttentionGradients draw_all_gradients(Arguments& a, const Shapes& s) {
  auto g = draw_gradients<AttentionGradients>(a, s);
  g.lse = a.input("lse", a.wide, s.lse);
  draw_bias_gradients(a, s, g);
  return g;
}

AttentionGradients draw_weight_gradients(Arguments& a, const Shapes& s) {
  AttentionGradients g;
  g.out = a.input("weights", a.wide, s.pairs);
  g.q = a.output("q", a.dtype, s.q);
  g.k = a.output("k", a.dtype, s.k);
  draw_bias_gradients(a, s, g);
  return g;
}

AttentionGradients draw_sums(Arguments& a, const Shapes& s) {
  AttentionGradients g;
  g.out = a.input("out", a.dtype, s.out);
  g.q = a.updated("q", a.wide, s.q);
  g.k = a.updated("k", a.wide, s.k);
  g.v = a.updated("v", a.wide, s.v);
  return g;
}

AttentionDirection draw_direction(Arguments& a, const Shapes& s, bool with_v) {
  return {a.input("q", a.dtype, s.q),
          a.input("k", a.dtype, s.k),
          with_v ? a.input("v", a.dtype, s.v) : View{},
          a.input("bias", a.dtype, s.pairs),
          a.input("relative_bias", a.wide, {a.sizes.h, 5}),
          a.input("sinks", a.wide, {a.sizes.h})};
}

std::vector<AttentionPart> draw_parts(Arguments& a, const Shapes& s, bool written = false) {
  const auto draw = [&](const char* name, DType type, const Shape& shape) {
    return written ? a.output(name, type, shape) : a.input(name, type, shape);
  };
  return {{draw("outputs", a.dtype, s.out), draw("lses", a.wide, s.lse)},
          {draw("outputs", a.dtype, s.out), draw("lses", a.wide, s.lse)}};
}

/// Heads of int8 rows are multiples of 8 wide.
KeysAndValues draw_rows(Arguments& a, bool in_int8, bool written) {
  const AxisSizes& z = a.sizes;
  const auto draw = [&](const char* name, int64_t width) {
    const Shape shape = {z.b, z.g, z.m, width};
    const DType type = in_int8 ? DType::i8 : a.dtype;
    return written ? a.output(name, type, shape) : a.input(name, type, shape, 60);
  };
  return {draw("k", in_int8 ? int8_key_width(8 * z.d) : 8 * z.d),
          draw("v", in_int8 ? int8_value_width(8 * z.e) : 8 * z.e)};
}

View over_input(Arguments& a, const char* name, const Shape& shape) {
  a.allow_in_place();
  return a.output(name, a.dtype, shape);
}

}  // namespace

const std::vector<TableOp>& op_table() {
  static const std::vector<TableOp> table = {
      AG_OP(attention, draw_logits(a, s, true),
            AttentionOutputs{a.output("out", a.dtype, s.out), a.output("lse", a.wide, s.lse),
                             a.output("stats", a.wide, s.stats)}),
      AG_OP(attention_backward, draw_logits(a, s, true), draw_saved(a, s),
            draw_all_gradients(a, s)),
      AG_OP(attention_weights, draw_logits(a, s, false), a.output("weights", a.wide, s.pairs)),
      AG_OP(attention_weights_backward, draw_logits(a, s, false),
            a.input("weights", a.wide, s.pairs), draw_weight_gradients(a, s)),
      AG_OP(attention_accumulate, draw_qkv<AttentionInputs>(a, s),
            AttentionOutputs{a.updated("out", a.wide, s.out), a.output("lse", a.wide, s.lse),
                             a.updated("stats", a.wide, s.stats)},
            false),
      AG_OP(attention_accumulate_backward, draw_qkv<AttentionInputs>(a, s), draw_saved(a, s),
            draw_sums(a, s), false),
      {"attention_under_intervals", under_rules<draw_intervals>},
      {"attention_under_groups", under_rules<draw_groups>},
      {"attention_under_selected_keys", under_rules<draw_selection<1>>},
      {"attention_under_selected_blocks", under_rules<draw_selection<16>>},
      {"to_dense_of_intervals", dense_form<draw_intervals>},
      {"to_dense_of_groups", dense_form<draw_groups>},
      {"paged_attention", paged},
      {"merge_attention", merge<false>},
      {"merge_attention_backward", merge<true>},
      AG_OP(attention_tangent, draw_logits(a, s, true), draw_saved(a, s),
            std::vector{draw_direction(a, s, true)},
            AttentionPart{a.output("out", a.dtype, s.out), a.output("lse", a.wide, s.lse)}),
      AG_OP(attention_backward_tangent, draw_logits(a, s, true), draw_saved(a, s),
            draw_direction(a, s, true), draw_all_gradients(a, s)),
      AG_OP(attention_weights_tangent, draw_logits(a, s, false),
            a.input("weights", a.wide, s.pairs), std::vector{draw_direction(a, s, false)},
            a.output("out", a.wide, s.pairs)),
      AG_OP(attention_weights_backward_tangent, draw_logits(a, s, false),
            a.input("weights", a.wide, s.pairs), draw_direction(a, s, false),
            draw_weight_gradients(a, s)),
      AG_OP(merge_attention_tangent, draw_parts(a, s), draw_parts(a, s),
            AttentionPart{a.output("out", a.dtype, s.out), a.output("lse", a.wide, s.lse)}),
      AG_OP(merge_attention_backward_tangent, draw_parts(a, s), draw_parts(a, s),
            AttentionPart{a.input("out", a.dtype, s.out), a.input("lse", a.wide, s.lse)},
            draw_parts(a, s, true)),
      AG_OP(quantize_kv, draw_rows(a, false, false), draw_rows(a, true, true)),
      AG_OP(dequantize_kv, draw_rows(a, true, false), draw_rows(a, false, true)),
      {"hierarchical_attention", hierarchical<false, false>},
      {"hierarchical_attention_backward", hierarchical<false, true>},
      {"causal_hierarchical_attention", hierarchical<true, false>},
      {"causal_hierarchical_attention_backward", hierarchical<true, true>},
      {"landmark_attention", landmark<false, false>},
      {"landmark_attention_backward", landmark<false, true>},
      {"landmark_retrieval", landmark<true, false>},
      {"landmark_retrieval_backward", landmark<true, true>},
      {"aft_full", free_transformer<Form::full, false>},
      {"aft_full_backward", free_transformer<Form::full, true>},
      {"aft_local", free_transformer<Form::local, false>},
      {"aft_local_backward", free_transformer<Form::local, true>},
      {"aft_of_images", free_transformer<Form::image, false>},
      {"aft_of_images_backward", free_transformer<Form::image, true>},
      {"aft_decode", free_transformer<Form::decode, false>},
      {"linear_attention", linear<false, false>},
      {"linear_attention_backward", linear<false, true>},
      {"linear_attention_packed", linear<true, false>},
      {"linear_attention_packed_backward", linear<true, true>},
      {"causal_conv1d", convolution<false>},
      {"causal_conv1d_backward", convolution<true>},
      {"rotary_embedding", rotary<rotary_embedding>},
      {"rotary_embedding_by_tables", rotary<rotary_embedding, true>},
      {"rotary_embedding_backward", rotary<rotary_embedding_backward>},
      AG_OP(soft_top_k, draw_weighing(a), a.output("weights", a.dtype, s.keys)),
      AG_OP(soft_top_k_backward, draw_weighing(a), a.input("weights", a.dtype, s.keys),
            a.output("scores", a.dtype, s.keys)),
      AG_OP(top_keys,
            TopKeysInputs{a.input("q", a.dtype, s.q), a.input("k", a.dtype, {z.b, z.m, z.d}),
                          a.input("weights", a.wide, s.lse), a.input("key_mask", kBool, s.keys),
                          true, a.number("scale", 0.5)},
            a.output("indices", kInt, {z.b, z.n, 3})),
      {"route", routing<false>},
      {"route_backward", routing<true>},
      AG_OP(lsh_buckets, a.input("projections", a.dtype, {z.b, z.m, z.h, 3}),
            a.integer("buckets", 5), a.output("ids", kLong, s.labels)),
      AG_OP(compaction_index, a.input("keep", kBool, s.labels), a.output("index", kLong, s.labels),
            a.output("counts", kLong, {z.b, z.h})),
      AG_OP(pad_index, a.input("index", kLong, s.labels, 9),
            a.input("counts", kInt, {z.b, z.h}, z.m), a.integer("pad", -1),
            a.output("out", kLong, s.labels)),
      AG_OP(sort_buckets, a.input("ids", kLong, s.labels, 3),
            a.output("sorted_ids", kLong, s.labels), a.output("index", kLong, s.labels)),
      AG_OP(gather_tokens, a.input("x", a.dtype, s.tokens),
            a.input("index", kLong, s.labels, z.m - 1), a.output("out", a.dtype, s.tokens)),
      AG_OP(gather_tokens_backward, a.input("index", kLong, s.labels, z.m - 1),
            a.input("grad_out", a.dtype, s.tokens), a.output("grad_x", a.dtype, s.tokens)),
      AG_OP(merge_positions, a.input("q_positions", kLong, s.labels, 9),
            a.input("k_positions", kInt, s.labels, 9), true,
            Timeline{a.output("queries", kLong, {z.b, 2 * z.m, z.h}),
                     a.output("keys", kLong, {z.b, 2 * z.m, z.h}),
                     a.output("slots", kLong, s.labels)}),
      AG_OP(cross_entropy,
            CrossEntropy{a.input("logits", a.dtype, {z.n, z.m + 1}),
                         a.input("targets", kLong, {z.n}, z.m), a.input("weights", a.wide, {z.n}),
                         a.integer("ignore_index", 0)},
            CrossEntropyResults{a.output("losses", a.wide, {z.n}),
                                over_input(a, "gradient", {z.n, z.m + 1}),
                                a.output("predictions", kLong, {z.n})}),
      AG_OP(log_softmax, a.input("logits", a.dtype, {z.n, z.m + 1}),
            over_input(a, "out", {z.n, z.m + 1})),
      AG_OP(log_softmax_backward, a.input("out", a.dtype, {z.n, z.m + 1}),
            a.input("grad_out", a.dtype, {z.n, z.m + 1}),
            over_input(a, "grad_logits", {z.n, z.m + 1})),
  };
  return table;
}

}  // namespace attention_grid::test
