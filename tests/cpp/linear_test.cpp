// The formulas are written on plain doubles, and differentiated by central differences.
#include "attention_grid/linear.h"

#include <cmath>
#include <limits>
#include <map>

#include "support/compare.h"
#include "support/device.h"
#include "support/random.h"

namespace attention_grid::test {
namespace {

using std::int64_t;
using Numbers = std::vector<double>;

/// By name, in row-major order. What is left out is empty.
using Values = std::map<std::string, Numbers>;

/// The tensors of a call of either op, and its sequences.
struct Trial {
  Trial(int seed, int64_t length) : random(seed), length(length), bounds{0, length} {
    dtype = random.pick({DType::f32, DType::f32, DType::bf16, DType::f16, DType::f64});
    if (!supports(dtype)) dtype = DType::f32;
    wide = accumulator_dtype(dtype);
    if (random.chance(0.4)) {
      const int64_t cut = random.between(1, static_cast<int>(length));
      bounds = {random.between(0, 1), cut, cut, length};
      offsets = Tensor(DType::i32, {4}, Numbers(bounds.begin(), bounds.end()));
    }
    if (random.chance(0.4)) {
      mask = Tensor(DType::boolean, {kBatch, length});
      mask.fill([&](const Index&) { return random.chance(0.7); });
    }
  }

  Tensor make(DType type, const Shape& shape) {
    return {type, shape, random.pick({Layout::contiguous, Layout::contiguous, Layout::stepped})};
  }

  Tensor normal(DType type, const Shape& shape, double deviation = 1) {
    return make(type, shape).fill([&](const Index&) { return deviation * random.normal(); });
  }

  /// Each input gets a tensor for its gradient.
  View input(const std::string& name, const Tensor& tensor) {
    gradients[name] = make(tensor.view().dtype, tensor.shape());
    return inputs[name] = tensor;
  }

  void result(const std::string& name, DType type, const Shape& shape) {
    results[name] = make(type, shape);
    upstream[name] = normal(type, shape);
  }

  int64_t sequences() const { return kBatch * (std::ssize(bounds) - 1); }

  /// Calls `visit(b, t)` for the visible tokens of a sequence.
  void walk(int64_t sequence, const std::function<void(int64_t, int64_t)>& visit) const {
    const int64_t b = sequence / (std::ssize(bounds) - 1);
    const int64_t place = sequence % (std::ssize(bounds) - 1);
    for (int64_t t = bounds[place]; t < bounds[place + 1]; ++t) {
      if (!mask || mask.get({0, 0, b, t}) != 0) visit(b, t);
    }
  }

  /// Checks every result, and some elements of each gradient.
  void expect(const std::function<Values(Values)>& formula) {
    Values given;
    for (const auto& [name, tensor] : inputs) given[name] = tensor.values();
    const auto expect_near = [&](const Tensor& tensor, double got, double exact) {
      const double rounding = unit_roundoff(tensor.view().dtype) * std::abs(exact);
      const double sums = (1e-7 + 400 * unit_roundoff(wide)) * (1 + std::abs(exact));
      ASSERT_NEAR(got, exact, rounding + sums);
    };
    for (const auto& [name, exact] : formula(given)) {
      SCOPED_TRACE(name);
      const Numbers got = results[name].values();
      ASSERT_EQ(got.size(), exact.size());
      for (std::size_t i = 0; i < got.size(); ++i) {
        ASSERT_NO_FATAL_FAILURE(expect_near(results[name], got[i], exact[i]));
      }
    }
    Values weights;
    for (const auto& [name, tensor] : upstream) weights[name] = tensor.values();
    const auto loss = [&](const std::string& name, int index, double change) {
      Values changed = given;
      changed[name][index] += change;
      double sum = 0;
      for (const auto& [result, values] : formula(changed)) {
        const Numbers& weight = weights[result];
        for (std::size_t i = 0; i < values.size(); ++i) sum += values[i] * weight[i];
      }
      return sum;
    };
    for (const auto& [name, values] : given) {
      SCOPED_TRACE("the gradient of " + name);
      const Numbers got = gradients[name].values();
      for (const double value : got) ASSERT_TRUE(std::isfinite(value));
      for (int sample = 0; sample < 4 && !values.empty(); ++sample) {
        const int i = random.between(0, static_cast<int>(values.size()) - 1);
        expect_near(gradients[name], got[i], (loss(name, i, 1e-5) - loss(name, i, -1e-5)) / 2e-5);
      }
      EXPECT_TRUE(gradients[name].gaps_are_untouched());
    }
  }

  static constexpr int64_t kBatch = 2;

  Random random;
  int64_t length;
  std::vector<int64_t> bounds;
  DType dtype;
  DType wide;
  Tensor offsets;
  Tensor mask;
  std::map<std::string, Tensor> inputs, gradients, results, upstream;
};

struct Heads {
  int64_t count;
  int64_t group;
  int64_t width;
  int64_t columns;
  bool normalizes;
};

Numbers row_of(const Numbers& x, int64_t row, const Heads& heads) {
  Numbers own(x.begin() + row * heads.width, x.begin() + (row + 1) * heads.width);
  double squares = 1e-6;
  for (const double value : own) squares += value * value;
  for (double& value : own) value /= heads.normalizes ? std::sqrt(squares) : 1;
  return own;
}

Values recurrence(const Trial& trial, const Heads& heads, Values x) {
  const int64_t width = heads.width;
  const int64_t columns = heads.columns;
  const Numbers &v = x["v"], &decay = x["decay"], &beta = x["beta"];
  const bool per_channel = std::ssize(decay) > std::ssize(v) / columns;
  Numbers out(v.size());
  Numbers states = x["state"];
  states.resize(trial.sequences() * heads.count * width * columns);
  for (int64_t head = 0; head < trial.sequences() * heads.count; ++head) {
    double* s = states.data() + head * width * columns;
    trial.walk(head / heads.count, [&](int64_t b, int64_t t) {
      const int64_t own = b * heads.count + head % heads.count;
      const int64_t row = own * trial.length + t;
      const Numbers q = row_of(x["q"], own / heads.group * trial.length + t, heads);
      const Numbers k = row_of(x["k"], own / heads.group * trial.length + t, heads);
      for (int64_t d = 0; d < width && !decay.empty(); ++d) {
        const double factor = std::exp(decay[per_channel ? row * width + d : row]);
        for (int64_t c = 0; c < columns; ++c) s[d * columns + c] *= factor;
      }
      for (int64_t c = 0; c < columns; ++c) {
        double written = v[row * columns + c];
        if (!beta.empty()) {
          for (int64_t d = 0; d < width; ++d) written -= s[d * columns + c] * k[d];
          written *= beta[row];
        }
        for (int64_t d = 0; d < width; ++d) {
          s[d * columns + c] += k[d] * written;
          out[row * columns + c] += 0.5 * s[d * columns + c] * q[d];
        }
      }
    });
  }
  return {{"out", out}, {"state", states}};
}

void try_linear_attention(int seed) {
  Trial t(seed, seed % 4 == 0 ? 1 : 5 + seed * 7 % 32);
  Random& random = t.random;
  const Heads heads{2, random.between(1, 2), random.pick({1, 6, 19, 34}),
                    random.pick({1, 5, 16, 35}), random.chance(0.5)};
  const Shape keys = {Trial::kBatch, heads.count / heads.group, t.length, heads.width};
  const Shape values = {Trial::kBatch, heads.count, t.length, heads.columns};
  const Shape gates = {Trial::kBatch, heads.count, t.length};
  const Shape states = {t.sequences(), heads.count, heads.width, heads.columns};
  LinearInputs in;
  in.q = t.input("q", t.normal(t.dtype, keys));
  in.k = t.input("k", t.normal(t.dtype, keys, 0.7 / std::sqrt(heads.width)));
  in.v = t.input("v", t.normal(t.dtype, values));
  if (seed % 3 > 0) {
    const Shape channels = {Trial::kBatch, heads.count, t.length, heads.width};
    in.decay = t.input("decay", t.make(t.wide, seed % 3 == 1 ? gates : channels).fill([&](auto) {
      return random.chance(0.9) ? -random.uniform() / 2
                                : random.pick({-30.0, -std::numeric_limits<double>::infinity()});
    }));
  }
  if (random.chance(0.6)) {
    in.beta = t.input("beta", t.make(t.wide, gates).fill([&](auto) { return random.uniform(); }));
  }
  if (random.chance(0.7)) in.state = t.input("state", t.normal(t.wide, states));
  in.key_mask = t.mask;
  in.offsets = t.offsets;
  in.scale = 0.5;
  in.normalize_qk = heads.normalizes && heads.width > 1;
  t.result("out", t.dtype, values);
  t.result("state", t.wide, states);
  auto& g = t.gradients;
  linear_attention(in, {t.results["out"], t.results["state"]}, test_context());
  linear_attention_backward(in, {t.upstream["out"], t.upstream["state"]},
                            {g["q"], g["k"], g["v"], g["decay"], g["beta"], g["state"]},
                            test_context());
  synchronize();
  Heads given = heads;
  given.normalizes = in.normalize_qk;
  t.expect([&](Values x) { return recurrence(t, given, std::move(x)); });
}

Values convolution(const Trial& trial, int64_t channels, int64_t taps, bool silu, Values x) {
  const Numbers &tokens = x["x"], &weight = x["weight"], &bias = x["bias"];
  Numbers out(tokens.size());
  Numbers states = x["state"];
  states.resize(trial.sequences() * (taps - 1) * channels);
  for (int64_t sequence = 0; sequence < trial.sequences(); ++sequence) {
    double* earlier = states.data() + sequence * (taps - 1) * channels;
    trial.walk(sequence, [&](int64_t b, int64_t t) {
      for (int64_t c = 0; c < channels; ++c) {
        const int64_t at = (b * trial.length + t) * channels + c;
        double z = bias.empty() ? 0 : bias[c];
        for (int64_t i = 0; i < taps; ++i) {
          const double value = i + 1 < taps ? earlier[i * channels + c] : tokens[at];
          z += weight[c * taps + i] * value;
          if (i > 0) earlier[(i - 1) * channels + c] = value;
        }
        out[at] = silu ? z / (1 + std::exp(-z)) : z;
      }
    });
  }
  return {{"out", out}, {"state", states}};
}

void try_convolution(int seed) {
  Trial t(seed, seed % 4 == 0 ? 2 : 5 + seed * 7 % 32);
  const int64_t channels = t.random.pick({1, 19, 70});
  const int64_t taps = t.random.pick({1, 2, 4, 16});
  const Shape tokens = {Trial::kBatch, t.length, channels};
  const Shape states = {t.sequences(), taps - 1, channels};
  ConvolutionInputs in;
  in.x = t.input("x", t.normal(t.dtype, tokens));
  in.weight = t.input("weight", t.normal(t.wide, {channels, taps}));
  if (t.random.chance(0.5)) in.bias = t.input("bias", t.normal(t.wide, {channels}));
  if (t.random.chance(0.7)) in.state = t.input("state", t.normal(t.dtype, states));
  in.key_mask = t.mask;
  in.offsets = t.offsets;
  in.silu = t.random.chance(0.5);
  t.result("out", t.dtype, tokens);
  t.result("state", t.dtype, states);
  auto& g = t.gradients;
  causal_conv1d(in, {t.results["out"], t.results["state"]}, test_context());
  causal_conv1d_backward(in, {t.upstream["out"], t.upstream["state"]},
                         {g["x"], g["weight"], g["bias"], g["state"]}, test_context());
  synchronize();
  t.expect([&](Values x) { return convolution(t, channels, taps, in.silu, std::move(x)); });
}

void for_each_seed(void (*attempt)(int)) {
  for_each_kernel_set([=] {
    for (int seed = 0; seed < 24; ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed);
      attempt(seed);
    }
  });
}

TEST(Linear, MatchesTheRecurrence) { for_each_seed(try_linear_attention); }
TEST(Linear, ConvolutionMatchesItsFormula) { for_each_seed(try_convolution); }

}  // namespace
}  // namespace attention_grid::test
