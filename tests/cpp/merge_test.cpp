#include "attention_grid/merge.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/compare.h"

namespace attention_grid::test {
namespace {

struct Part {
  Tensor out;
  Tensor lse;

  operator AttentionPart() const { return {out, lse}; }  // NOLINT(google-explicit-constructor)
};

Part unwritten(DType dtype, const Shape& shape, Layout layout = Layout::contiguous) {
  return {Tensor(dtype, shape, layout),
          Tensor(accumulator_dtype(dtype), {shape[0], shape[1], shape[2]}, layout)};
}

Part scalar(double out, double lse) {
  return {Tensor(DType::f32, {1, 1, 1, 1}, std::vector{out}),
          Tensor(DType::f32, {1, 1, 1}, std::vector{lse})};
}

Part merge(const std::vector<Part>& parts) {
  Part merged = unwritten(parts[0].out.view().dtype, parts[0].out.shape());
  merge_attention(std::vector<AttentionPart>(parts.begin(), parts.end()), merged, test_context());
  synchronize();
  return merged;
}

std::vector<Part> merge_backward(const std::vector<Part>& parts, const Part& gradient) {
  std::vector<Part> results;
  results.reserve(parts.size());
  for (const Part& part : parts) {
    results.push_back(unwritten(part.out.view().dtype, part.out.shape(), Layout::heads_inside));
  }
  merge_attention_backward(std::vector<AttentionPart>(parts.begin(), parts.end()), gradient,
                           std::vector<AttentionPart>(results.begin(), results.end()),
                           test_context());
  synchronize();
  return results;
}

void expect_merged(const Part& a, const Part& b, double out, double lse) {
  for (const Part& merged : {merge({a, b}), merge({b, a})}) {
    EXPECT_TRUE(holds(merged.out, {out}));
    EXPECT_TRUE(holds(merged.lse, {lse}));
  }
}

TEST(Merge, WorkedExamples) {
  const Part empty = scalar(NAN, -INFINITY);
  expect_merged(scalar(1, 0), scalar(2, 100), 2, 100);
  expect_merged(scalar(1, 0), scalar(5, std::log(3)), 4, std::log(4));
  expect_merged(empty, scalar(2, 100), 2, 100);
  expect_merged(empty, empty, 0, -INFINITY);
  expect_merged(scalar(1, NAN), scalar(2, 100), NAN, NAN);
  for (const Part& result : merge_backward({empty, empty}, scalar(1, 1))) {
    EXPECT_TRUE(holds(result.out, {0}));
    EXPECT_TRUE(holds(result.lse, {0}));
  }
}

TEST(Merge, JoinsAttentionOverDisjointKeys) {
  Instance instance({.options = "causal"});
  const Results whole = instance.infer();
  std::vector<Part> parts;
  for (int piece = 0; piece < 3; ++piece) {
    instance.mask =
        Tensor(DType::boolean, {70}).fill([&](const Index& i) { return i[3] / 25 == piece; });
    const Results results = instance.infer();
    parts.push_back({results.out, results.lse});
  }
  const Part merged = merge(parts);
  EXPECT_TRUE(holds(merged.out, whole.out.values()));
  EXPECT_TRUE(holds(merged.lse, whole.lse.values()));
}

void expect_the_formula(DType dtype, int count, int64_t width, Random& random) {
  const Shape shape = {2, 3, 5, width};
  const auto draw = [&](double empty_share) {
    Part part = unwritten(dtype, shape, static_cast<Layout>(random.between(0, 5)));
    part.out.fill([&](const Index&) { return random.normal(); });
    part.lse.fill(
        [&](const Index&) { return random.chance(empty_share) ? -INFINITY : random.normal(); });
    return part;
  };
  std::vector<Part> parts(count);
  for (Part& part : parts) part = draw(&part == parts.data() ? 0 : 0.3);
  const Part gradient = draw(0);

  std::vector<double> lse(30);
  std::vector<double> out(30 * width);
  for (const Part& part : parts) {
    const std::vector<double> own = part.lse.values();
    for (int row = 0; row < 30; ++row) lse[row] += std::exp(own[row]);
  }
  for (double& sum : lse) sum = std::log(sum);
  for (const Part& part : parts) {
    const std::vector<double> own = part.lse.values();
    const std::vector<double> values = part.out.values();
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      out[i] += std::exp(own[i / width] - lse[i / width]) * values[i];
    }
  }
  const double fine = 200 * unit_roundoff(accumulator_dtype(dtype));
  const double coarse = fine + unit_roundoff(dtype);
  const Part merged = merge(parts);
  EXPECT_TRUE(holds(merged.out, out, coarse));
  EXPECT_TRUE(holds(merged.lse, lse, fine));

  const std::vector<Part> results = merge_backward(parts, gradient);
  for (int index = 0; index < count; ++index) {
    const std::vector<double> own = parts[index].lse.values();
    const std::vector<double> values = parts[index].out.values();
    std::vector<double> dout = gradient.out.values();
    std::vector<double> dlse = gradient.lse.values();
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      dlse[i / width] += dout[i] * (values[i] - out[i]);
      dout[i] *= std::exp(own[i / width] - lse[i / width]);
    }
    for (int row = 0; row < 30; ++row) dlse[row] *= std::exp(own[row] - lse[row]);
    EXPECT_TRUE(holds(results[index].out, dout, coarse));
    EXPECT_TRUE(holds(results[index].lse, dlse, fine));
  }
}

TEST(Merge, MatchesItsFormulaWithGradients) {
  Random random(1);
  for (const DType dtype : {DType::f32, DType::f64, DType::bf16, DType::f16}) {
    if (!supports(dtype)) continue;
    for (const int width : {0, 1, 59, 64, 300}) {
      SCOPED_TRACE(testing::Message()
                   << "dtype " << static_cast<int>(dtype) << ", width " << width);
      expect_the_formula(dtype, width == 1 ? 40 : random.between(1, 4), width, random);
    }
  }
}

}  // namespace
}  // namespace attention_grid::test
