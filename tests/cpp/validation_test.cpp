// Bad arguments are refused with a clear message, before anything is written.
#include <gtest/gtest.h>

#include <cmath>
#include <stdexcept>

#include "attention_grid/merge.h"
#include "support/compare.h"

namespace attention_grid::test {
namespace {

std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "no error";
}

class Validation : public testing::Test {
 protected:
  // The view stays valid until the test ends.
  View tensor(DType dtype, const Shape& shape, double value = 0) {
    return tensors_.emplace_back(dtype, shape).fill([=](const Index&) { return value; });
  }

  void expect_refusal(const std::string& message) {
    EXPECT_EQ(error_of([&] { attention(inputs_, outputs_); }), "attention: " + message);
    EXPECT_TRUE(holds(out_, std::vector<double>(out_.size(), NAN)));
    inputs_ = instance_.inputs();
    outputs_ = {out_, {}, {}};
  }

  void expect_refusal(const Pattern& pattern, const std::string& message) {
    inputs_.pattern = pattern;
    expect_refusal(message);
  }

  const Instance instance_{{.heads = 4, .queries = 3, .keys = 5, .width = 8, .value_width = 6}};
  const Tensor out_{DType::f32, {2, 4, 3, 6}};
  AttentionInputs inputs_ = instance_.inputs();
  AttentionOutputs outputs_{out_, {}, {}};

 private:
  std::vector<Tensor> tensors_;
};

TEST_F(Validation, OfShapes) {
  inputs_.q = tensor(DType::f32, {4, 3, 8});
  expect_refusal("q must have shape [B, H, Nq, D], got [4, 3, 8]");
  inputs_.v = tensor(DType::f32, {2, 2, 6, 6});
  expect_refusal("v must have shape [B=2, Hkv=2, Nk=5, Dv], got [2, 2, 6, 6]");
  inputs_.k = tensor(DType::f32, {2, 3, 5, 8});
  expect_refusal("k must have a number of heads that divides q's 4, got 3");
  inputs_.k = tensor(DType::f32, {2, 0, 5, 8});
  expect_refusal("k must have a number of heads that divides q's 4, got 0");
  inputs_.q = tensor(DType::f32, {2, 4, 3, 1025});
  expect_refusal("the head dimension of q must be between 0 and 1024, got 1025");
  inputs_.q.shape[2] = int64_t{1} << 40;
  expect_refusal("the length of q must be between 0 and 1073740800, got 1099511627776");
  inputs_.mask = tensor(DType::boolean, {2, 5});
  expect_refusal("mask must broadcast to [B=2, H=4, Nq=3, Nk=5], got [2, 5]");
  inputs_.relative_bias = tensor(DType::f32, {4, 6});
  expect_refusal("relative_bias must have an odd number of columns, 2R+1, got 6");
  outputs_.lse = tensor(DType::f32, {2, 4, 5});
  expect_refusal("lse must have shape [B=2, H=4, Nq=3], got [2, 4, 5]");
}

TEST_F(Validation, OfDTypesDevicesAndMemory) {
  inputs_.v = tensor(DType::bf16, {2, 2, 5, 6});
  expect_refusal("v must be float32, got bfloat16");
  inputs_.bias = tensor(DType::f64, {5});
  expect_refusal("bias must be float32, got float64");
  inputs_.kv_lengths = tensor(DType::f32, {2});
  expect_refusal("kv_lengths must be int32 or int64, got float32");
  inputs_.k.device = {DeviceKind::cuda, 1};
  expect_refusal("k must be on cpu, got cuda:1");
  inputs_.k = {};
  expect_refusal("k must be a tensor, got none");
  inputs_.k.data = nullptr;
  expect_refusal("k must have data, got a null pointer");
  inputs_.k.data = static_cast<char*>(inputs_.k.data) + 1;
  expect_refusal("k must be aligned to the size of its elements, got an unaligned pointer");
  outputs_.out.strides[1] = 0;
  expect_refusal("out must have an address for each element, got stride 0 on axis 1");
}

TEST_F(Validation, OfValues) {
  inputs_.scale = 1e300;
  expect_refusal("scale must be finite, got 1e+300");
  inputs_.softcap = 0;
  expect_refusal("softcap must be positive and finite, got 0");
  inputs_.dropout = NAN;
  expect_refusal("dropout must be between 0 and 1, got nan");
  inputs_.dropout = 0.5;
  expect_refusal("seed must be a tensor, got none");
  inputs_.kv_lengths = tensor(DType::i64, {2}, 6);
  expect_refusal("each of kv_lengths must be between 0 and 5, got 6");
}

TEST_F(Validation, OfPatterns) {
  expect_refusal(patterns::documents(tensor(DType::i64, {2, 1})),
                 "the ids of documents must have shape [B=2, Nk=5], in which only B and H may be 1 "
                 "or absent, got [2, 1]");
  expect_refusal(patterns::padding(tensor(DType::i32, {2, 5})),
                 "the key_mask of padding must be bool, got int32");
  expect_refusal(patterns::prefix(tensor(DType::i32, {2}, -1)),
                 "the lengths of prefix must not be negative, got -1");
  expect_refusal(
      patterns::packed(tensor(DType::i32, {3}, 6)),
      "the offsets of packed must never fall and stay between 0 and Nk=5, got 6 at index 0");
  expect_refusal(patterns::blocks(tensor(DType::boolean, {2, 3}), 2),
                 "the layout of blocks must have at least 3 rows and 3 columns, to cover every "
                 "position and key, got [2, 3]");

  Pattern many;
  for (int length = 0; length < 25; ++length) many = many & patterns::prefix(length);
  expect_refusal(many, "the number of rules in pattern must be between 1 and 24, got 25");
  const std::vector<int64_t> ones(9, 1);
  const Pattern nine = patterns::dilated(ones, ones);
  expect_refusal(nine & patterns::dilated(ones, ones),
                 "the number of branches in pattern must be between 1 and 64, got 81");

  EXPECT_THROW(nine | patterns::causal(), std::invalid_argument);
  EXPECT_THROW(Pattern({{Pattern::Kind::both, {}, {}}}), std::invalid_argument);
  EXPECT_THROW(Pattern(std::vector<Pattern::Node>(2)), std::invalid_argument);
  EXPECT_EQ(error_of([] { patterns::dilated(4, 0); }), "dilated: rate must be positive, got 0");
}

TEST_F(Validation, OfGradients) {
  const Tensor dq(DType::f32, instance_.q.shape());
  AttentionGradients gradients;
  gradients.out = instance_.out_gradient;
  gradients.q = dq;
  gradients.k = tensor(DType::f32, instance_.k.shape());
  gradients.v = tensor(DType::f32, instance_.v.shape());
  const auto backward = [&] { attention_backward(inputs_, outputs_, gradients); };
  EXPECT_EQ(error_of(backward),
            "attention_backward: stats must be the tensor that attention wrote, got none");
  outputs_.stats = tensor(DType::f32, {2, 4, 3, 2});
  gradients.bias = tensor(DType::f32, {3, 5});
  EXPECT_EQ(error_of(backward),
            "attention_backward: the gradient of bias must be left out along with its input, got a "
            "tensor");
  inputs_.bias = tensor(DType::f32, {1, 5});
  EXPECT_EQ(
      error_of(backward),
      "attention_backward: the gradient of bias must have the shape of its input, [1, 5], got "
      "[3, 5]");
  EXPECT_TRUE(holds(dq, std::vector<double>(dq.size(), NAN)));
}

TEST_F(Validation, OfMerges) {
  const View lse = tensor(DType::f32, {2, 4, 3});
  const AttentionPart parts[] = {{instance_.out_gradient, lse}, {instance_.q, lse}};
  EXPECT_EQ(
      error_of([&] {
        merge_attention(parts, {out_, {}});
      }),
      "merge_attention: each of outputs must have shape [B=2, H=4, N=3, Dv=6], got [2, 4, 3, 8]");
  EXPECT_THROW(merge_attention({}, {out_, {}}), std::invalid_argument);
  EXPECT_THROW(merge_attention_backward({parts, 1}, parts[0], {}), std::invalid_argument);
}

}  // namespace
}  // namespace attention_grid::test
