// AFT against its definition in float64, on every back end.
#include "attention_grid/aft.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <random>

#include "support/compare.h"
#include "support/device.h"

namespace attention_grid::test {
namespace {

using std::int64_t;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kBatch = 2;
constexpr int64_t kLength = 50;
constexpr int64_t kLine = 10;
constexpr int64_t kChannels = 6;
constexpr int64_t kHeads = 2;

struct Form {
  const char* name;
  View AftInputs::*argument;
  Shape shape;
};

const Form kForms[] = {
    {"simple", nullptr, {}},
    {"band", &AftInputs::band, {kLength, 9}},
    {"shared_band", &AftInputs::band, {1, 11}},
    {"batched_band", &AftInputs::band, {kBatch, 1, 3}},
    {"bias", &AftInputs::bias, {kLength, kLength}},
    {"batched_bias", &AftInputs::bias, {kBatch, kLength, kLength}},
    {"conv1d", &AftInputs::kernel, {kHeads, 9}},
    {"conv2d", &AftInputs::kernel, {kHeads, 3, 5}},
};

/// The output, then the gradients of q, k, v and the weights.
using Results = std::array<std::vector<double>, 5>;

struct Example {
  Example(const Form& form, bool causal, double spread, DType dtype, int64_t channels = kChannels)
      : is_kernel(form.argument == &AftInputs::kernel), channels(channels), form(form) {
    std::mt19937 generator(7);
    const auto draw = [&](DType type, const Shape& shape, double size, Layout layout) {
      std::uniform_real_distribution<double> uniform(-size, size);
      return Tensor(type, shape, layout).fill([&](const Index&) { return uniform(generator); });
    };
    const Shape shape = {kBatch, kLength, channels};
    q = draw(dtype, shape, 3, Layout::heads_inside);
    k = draw(dtype, {kBatch, kLength, is_kernel ? kHeads : channels}, spread, Layout::contiguous);
    v = draw(dtype, shape, 1, Layout::transposed);
    grad = draw(dtype, shape, 1, Layout::stepped);
    mask = Tensor(DType::boolean, {kBatch, kLength}).fill([](const Index& i) {
      return i[2] == 0 || (i[3] > 2 && i[3] % 9 != 0);
    });
    for (int64_t c = 0; c < channels; ++c) v.set({0, 1, 9, c}, std::nan(""));
    inputs.q = q, inputs.k = k, inputs.v = v, inputs.key_mask = mask;
    if (form.argument != nullptr) {
      w = draw(accumulator_dtype(dtype), form.shape, spread, Layout::stepped);
      inputs.*form.argument = w;
    }
    inputs.image_width = is_kernel && form.shape.size() == 3 ? kLine : 0;
    inputs.causal = causal && inputs.image_width == 0;
  }

  std::optional<Index> weight_index(int64_t b, int64_t head, int64_t t, int64_t j) const {
    if (!w) return {};
    if (inputs.bias) return Index{0, b, t, j};
    const int64_t taps = form.shape.back();
    const int64_t origin = is_kernel && inputs.causal ? taps - 1 : taps / 2;
    const int64_t line = inputs.image_width == 0 ? kLength : kLine;
    const int64_t column = j % line - t % line + origin;
    const int64_t down = j / line - t / line;
    if (column < 0 || column >= taps || std::abs(down) > 1) return {};
    if (!is_kernel) return Index{0, b, t, column};
    return inputs.image_width == 0 ? Index{0, 0, head, column} : Index{0, head, down + 1, column};
  }

  void add_query(int64_t b, int64_t t, int64_t c, Results& results) const {
    const int64_t head = is_kernel ? c / (channels / kHeads) : c;
    std::vector<std::pair<int64_t, double>> shares;
    double top = -kInfinity;
    for (int64_t j = 0; j < (inputs.causal ? t + 1 : kLength); ++j) {
      if (mask.get({0, 0, b, j}) == 0) continue;
      const std::optional<Index> at = weight_index(b, head, t, j);
      shares.emplace_back(j, k.get({0, b, j, head}) + (at ? w.get(*at) : 0));
      top = std::max(top, shares.back().second);
    }
    double sum = 0;
    double mean = 0;
    for (auto& [j, share] : shares) sum += share = std::exp(share - top);
    for (auto& [j, share] : shares) mean += (share /= sum) * v.get({0, b, j, c});
    const Index own = {0, b, t, c};
    const double gate = 1 / (1 + std::exp(-q.get(own)));
    results[0][q.row_major_offset(own)] = gate * mean;
    results[1][q.row_major_offset(own)] = grad.get(own) * gate * (1 - gate) * mean;
    for (const auto& [j, share] : shares) {
      const double dv = grad.get(own) * gate * share;
      const double dk = dv * (v.get({0, b, j, c}) - mean);
      results[2][k.row_major_offset({0, b, j, head})] += dk;
      results[3][v.row_major_offset({0, b, j, c})] += dv;
      if (const auto at = weight_index(b, head, t, j)) results[4][w.row_major_offset(*at)] += dk;
    }
  }

  Results reference() const {
    const auto zeros = [](const Tensor& x) { return std::vector<double>(x ? x.size() : 0); };
    Results results = {zeros(q), zeros(q), zeros(k), zeros(v), zeros(w)};
    for (int64_t i = 0; i < q.size(); ++i) {
      add_query(i / channels / kLength, i / channels % kLength, i % channels, results);
    }
    return results;
  }

  bool is_kernel;
  int64_t channels;
  const Form& form;
  Tensor q, k, v, w, grad, mask;
  AftInputs inputs;
};

Tensor like(const Tensor& x) { return x ? Tensor(x.view().dtype, x.shape()) : Tensor(); }

void expect_close(const Tensor& got, const std::vector<double>& expected, double precision) {
  double size = 1;
  for (const double x : expected) size = std::max(size, std::abs(x));
  EXPECT_TRUE(holds(got, expected, precision * size));
}

void check(const Example& x, double precision) {
  const Results expected = x.reference();
  const auto run = [&] {
    const bool uniform = !x.w && !x.inputs.causal;
    const Tensor stats(accumulator_dtype(x.q.view().dtype),
                       {kBatch, 2, uniform ? 1 : kLength, x.channels});
    const Tensor got[] = {like(x.q), like(x.q), like(x.k), like(x.v), like(x.w)};
    aft(x.inputs, {got[0], stats}, test_context());
    aft_backward(x.inputs, {got[0], stats}, {x.grad, got[1], got[2], got[3], got[4]},
                 test_context());
    synchronize();
    for (int i = 0; i < (x.w ? 5 : 4); ++i) {
      SCOPED_TRACE(testing::Message() << x.form.name << ", result " << i);
      expect_close(got[i], expected[i], precision);
    }
  };
  // CUDA has one set of AFT kernels.
  if (test_device().kind == DeviceKind::cuda) return run();
  for_each_kernel_set(run);
}

// A logit near 400 is rounded by 1.5e-5 in fp32, and its share with it.
TEST(Aft, EveryFormMatchesTheFormula) {
  for (const Form& form : kForms) {
    const bool odd = (&form - kForms) % 2 == 1;
    check(Example(form, odd, 2, DType::f32), 3e-6);
    check(Example(form, !odd, 200, DType::f32), 1e-4);
  }
}

TEST(Aft, SixteenBitTensorsOfManyChannels) {
  check(Example(kForms[2], true, 2, DType::bf16, 134), 4 * unit_roundoff(DType::bf16));
  check(Example(kForms[6], false, 2, DType::f16, 40), 4 * unit_roundoff(DType::f16));
}

TEST(Aft, CarriesSumsAlongALongSequence) {
  constexpr int64_t length = 1100;
  const Shape shape = {1, length, 1};
  const Tensor zeros = Tensor(DType::f32, shape).fill([](const Index&) { return 0; });
  const Tensor ramp = like(zeros).fill([](const Index& i) { return i[2]; });
  const Tensor band(DType::f32, {1, 3}, {0, 0, 0});
  AftInputs inputs;
  inputs.q = zeros, inputs.k = zeros, inputs.v = ramp, inputs.band = band;
  for (const bool causal : {false, true}) {
    inputs.causal = causal;
    const Tensor out = like(zeros);
    aft(inputs, {out, {}}, test_context());
    synchronize();
    const auto half_mean = [&](const Index& i) { return 0.25 * (causal ? i[2] : length - 1); };
    expect_close(out, like(zeros).fill(half_mean).values(), 1e-6);
  }
}

/// Tokens [begin, end) along an axis.
View part(View view, int axis, int64_t begin, int64_t end, int64_t element_size = 4) {
  view.data = static_cast<char*>(view.data) + begin * view.strides[axis] * element_size;
  view.shape[axis] = end - begin;
  return view;
}

TEST(Aft, DecodingEqualsTheFullPass) {
  const Example x(kForms[1], true, 30, DType::f32);
  const Tensor out = like(x.q);
  Tensor state;
  for (const auto& [begin, end] : {std::pair{0, 5}, {5, 6}, {6, 7}, {7, 50}}) {
    AftInputs piece = x.inputs;
    for (View* view : {&piece.q, &piece.k, &piece.v}) *view = part(*view, 1, begin, end);
    piece.band = part(piece.band, 0, begin, end);
    piece.key_mask = part(piece.key_mask, 1, begin, end, 1);
    const Tensor next(DType::f32, {kBatch, 13, kChannels});
    aft_decode(piece, state, part(out, 1, begin, end), next, test_context());
    synchronize();
    state = next;
  }
  expect_close(out, x.reference()[0], 1e-5);
}

}  // namespace
}  // namespace attention_grid::test
