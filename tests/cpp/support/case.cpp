#include "support/case.h"

#include <algorithm>
#include <cmath>

namespace attention_grid::test {

bool Case::has(const std::string& option) const {
  return (std::string(" ") + options + " ").find(std::string(" ") + option + " ") !=
         std::string::npos;
}

std::ostream& operator<<(std::ostream& stream, const Case& c) {
  constexpr const char* kDTypes[] = {"f32", "f64", "bf16", "f16"};
  return stream << "Case{.seed = " << c.seed
                << ", .dtype = DType::" << kDTypes[static_cast<int>(c.dtype)]
                << ", .batch = " << c.batch << ", .heads = " << c.heads
                << ", .kv_heads = " << c.kv_heads << ", .queries = " << c.queries
                << ", .keys = " << c.keys << ", .width = " << c.width
                << ", .value_width = " << c.value_width << ", .options = \"" << c.options
                << "\", .pattern = \"" << c.pattern << "\"}";
}

Case random_case(std::uint64_t seed) {
  Random random(~seed);
  const auto length = [&] {
    const int edge = random.pick({2, 16, 16, 32, 64, 64, 96, 128, 192, 256});
    return random.chance(0.2) ? random.between(1, 300) : edge + random.between(-1, 1);
  };
  const auto width = [&] { return random.pick({1, 3, 8, 16, 24, 32, 59, 64, 64, 64, 80, 128}); };
  Case c{.seed = seed};
  c.dtype = random.pick({DType::f32, DType::f32, DType::f64, DType::bf16, DType::bf16, DType::f16});
  if (!supports(c.dtype)) c.dtype = DType::bf16;
  c.keys = length();
  c.queries = random.pick({c.keys, c.keys, c.keys, length(), length(), random.between(1, 5)});
  c.width = width();
  c.value_width = random.chance(0.75) ? c.width : width();
  do {
    c.batch = random.between(1, 3);
    c.kv_heads = random.between(1, 3);
    c.heads = c.kv_heads * random.pick({1, 1, 2, 3});
  } while (c.batch * c.heads > 2 &&
           c.batch * c.heads * (c.queries + 16) * (c.keys + 16) * (c.width + c.value_width + 64) >
               12'000'000);
  return c;
}

Instance::Instance(const Case& description) : c(description) {
  Random random(c.seed);
  q = normal(c.dtype, {c.batch, c.heads, c.queries, c.width}, random);
  k = normal(c.dtype, {c.batch, c.kv_heads, c.keys, c.width}, random);
  v = normal(c.dtype, {c.batch, c.kv_heads, c.keys, c.value_width}, random);
  out_gradient = normal(c.dtype, {c.batch, c.heads, c.queries, c.value_width}, random);
  if (c.has("lse_gradient")) {
    lse_gradient = normal(accumulator_dtype(c.dtype), {c.batch, c.heads, c.queries}, random);
  }
  visibility = make_visibility(c.pattern, c.sizes(), random);
  settings.causal = c.has("causal");
  settings.top_left = c.has("top_left");
  if (c.has("mask")) mask = random_mask(c.sizes(), layout(random, false), random);
  if (c.has("kv_lengths")) {
    kv_lengths = Tensor(random.pick({DType::i32, DType::i64}), {c.batch}, Layout::stepped);
    kv_lengths.fill([&](const Index&) {
      return random.pick({0, c.keys, random.between(0, c.keys), random.between(c.keys / 2, c.keys),
                          random.between(c.keys / 2, c.keys)});
    });
  }
  if (c.has("scale")) settings.scale = random.pick({-1.0, 0.0, 0.3, 2.0}) / std::sqrt(c.width + 1);
  if (c.has("softcap")) settings.softcap = random.pick({0.7, 3.0, 30.0});
  if (c.has("dropout")) {
    settings.dropout = random.pick({0.1, 0.2, 0.5});
    seed = Tensor(DType::i64, {1}, {std::floor(random.uniform() * 0x1p50)});
  }
  make_biases(random);
  if (c.has("nan")) spoil_unseen_keys();
}

void Instance::make_biases(Random& random) {
  const DType accumulator = accumulator_dtype(c.dtype);
  if (c.has("bias")) {
    const Shape shape = {random.pick({1, c.batch}), random.pick({1, c.heads}),
                         random.chance(0.25) ? 1 : c.queries, random.chance(0.1) ? 1 : c.keys};
    const double hidden = random.pick({0.0, 0.0, 0.3});
    const DType dtype = random.pick({c.dtype, accumulator});
    bias = Tensor(dtype, shape, layout(random, false)).fill([&](const Index&) {
      return random.chance(hidden) ? -INFINITY : random.normal();
    });
  }
  if (c.has("relative_bias")) {
    relative_bias = normal(accumulator, {c.heads, 2 * random.pick({0, 3, 40, 400}) + 1}, random);
  }
  if (c.has("alibi")) {
    alibi_slopes = Tensor(accumulator, random.pick({Shape{c.heads}, Shape{c.batch, c.heads}}));
    alibi_slopes.fill([&](const Index&) { return std::exp2(-2 - 6 * random.uniform()); });
  }
  if (c.has("sinks")) sinks = normal(accumulator, {c.heads}, random);
}

void Instance::spoil_unseen_keys() const {
  const int group = c.heads / c.kv_heads;
  for (int b = 0; b < c.batch; ++b) {
    for (int kv_head = 0; kv_head < c.kv_heads; ++kv_head) {
      for (int key = 0; key < c.keys; ++key) {
        bool seen = false;
        for (int reader = 0; !seen && reader < group * c.queries; ++reader) {
          seen = count(b, kv_head * group + reader % group, reader / group, key) > 0;
        }
        for (int d = 0; !seen && d < c.width; ++d) k.set({b, kv_head, key, d}, NAN);
        for (int d = 0; !seen && d < c.value_width; ++d) v.set({b, kv_head, key, d}, NAN);
      }
    }
  }
}

Layout Instance::layout(Random& random, bool for_output) const {
  if (!c.has("strided")) return Layout::contiguous;
  const Layout last = for_output || c.has("nan") ? Layout::reversed : Layout::expanded;
  return static_cast<Layout>(random.between(0, static_cast<int>(last)));
}

Tensor Instance::normal(DType dtype, const Shape& shape, Random& random) const {
  return Tensor(dtype, shape, layout(random, false)).fill([&](const Index&) {
    return random.normal();
  });
}

AttentionInputs Instance::inputs() const {
  AttentionInputs inputs = settings;
  inputs.q = q;
  inputs.k = k;
  inputs.v = v;
  inputs.pattern = visibility.pattern;
  inputs.mask = mask;
  inputs.kv_lengths = kv_lengths;
  inputs.bias = bias;
  inputs.relative_bias = relative_bias;
  inputs.alibi_slopes = alibi_slopes;
  inputs.sinks = sinks;
  inputs.seed = seed;
  return inputs;
}

int Instance::position(int b, int row) const {
  const int length = kv_lengths ? static_cast<int>(kv_lengths.get({0, 0, 0, b})) : c.keys;
  return settings.top_left ? row : row + length - c.queries;
}

int Instance::count(int b, int h, int row, int key) const {
  const int at = position(b, row);
  const bool hidden = (kv_lengths && key >= kv_lengths.get({0, 0, 0, b})) ||
                      (settings.causal && key > at) || (mask && mask.get({b, h, row, key}) == 0) ||
                      (bias && bias.get({b, h, row, key}) == -INFINITY);
  return hidden ? 0 : visibility.count({b, h, row, at, key});
}

Results Instance::forward(bool with_stats, const Context& context) const {
  Random random(c.seed + 1);
  const DType accumulator = accumulator_dtype(c.dtype);
  Results results;
  results.out = Tensor(c.dtype, out_gradient.shape(), layout(random, true));
  results.lse = Tensor(accumulator, {c.batch, c.heads, c.queries}, layout(random, true));
  if (with_stats) {
    results.stats = Tensor(accumulator, {c.batch, c.heads, c.queries, 2}, layout(random, true));
  }
  attention(inputs(), {results.out, results.lse, results.stats}, context);
  synchronize();
  return results;
}

Results Instance::infer(const Context& context) const { return forward(false, context); }

Results Instance::train(const Context& context) const {
  Results results = forward(true, context);
  Random random(c.seed + 2);
  const auto like = [&](const Tensor& input, DType dtype) {
    return input ? Tensor(dtype, input.shape(), layout(random, true)) : Tensor();
  };
  const DType accumulator = accumulator_dtype(c.dtype);
  results.q = like(q, c.dtype);
  results.k = like(k, c.dtype);
  results.v = like(v, c.dtype);
  results.bias = like(bias, accumulator);
  results.relative_bias = like(relative_bias, accumulator);
  results.sinks = like(sinks, accumulator);
  attention_backward(inputs(), {results.out, {}, results.stats},
                     {out_gradient, lse_gradient, results.q, results.k, results.v, results.bias,
                      results.relative_bias, results.sinks},
                     context);
  synchronize();
  return results;
}

}  // namespace attention_grid::test
