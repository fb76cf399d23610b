// Landmark attention and its gradients against the formula in float64.
#include "attention_grid/landmark.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "support/compare.h"
#include "support/device.h"
#include "support/random.h"

namespace attention_grid::test {
namespace {

using std::int64_t;
using Values = std::vector<double>;

struct Setting {
  DType dtype = DType::bf16;
  int batch = 1;
  int heads = 1;
  int kv_heads = 1;
  int queries = 0;
  int keys = 0;
  int width = 16;
  int value_width = 16;
  int block_size = 64;
  std::optional<double> landmark_rate = {};
  std::optional<double> key_rate = {};
  std::optional<double> scale = {};
  std::optional<int64_t> top_k = {};
  Layout layout = Layout::contiguous;
  bool deterministic = false;
};

/// One term of a query's outer softmax: a past block, or a token of its own block by itself.
struct Group {
  std::vector<int> tokens;
  int gate = -1;
};

Values softmax(Values x) {
  const double top = *std::max_element(x.begin(), x.end());
  for (double& value : x) value = std::exp(value - top);
  const double sum = std::accumulate(x.begin(), x.end(), 0.0);
  for (double& value : x) value /= sum;
  return x;
}

class Example {
 public:
  Example(const Setting& setting, Random& random) : s_(setting) {
    // Multiples of 1/16 make the products exact, so no rounding changes the choice of blocks.
    const auto draw = [&](int heads, int rows, int columns) {
      return Tensor(s_.dtype, {s_.batch, heads, rows, columns}, s_.layout).fill([&](const Index&) {
        return std::round(16 * random.normal()) / 16;
      });
    };
    const auto flags = [&](std::optional<double> rate) {
      if (!rate) return Tensor();
      return Tensor(DType::boolean, {s_.batch, s_.keys}).fill([&](const Index&) {
        return random.chance(*rate);
      });
    };
    tensors_ = {draw(s_.heads, s_.queries, s_.value_width), draw(s_.heads, s_.queries, s_.width),
                draw(s_.kv_heads, s_.keys, s_.width), draw(s_.kv_heads, s_.keys, s_.value_width)};
    is_mem_ = flags(s_.landmark_rate);
    key_mask_ = flags(s_.key_rate);
    for (int i = 0; i < kCount; ++i) {
      values_[i] = tensors_[i].values();
      expected_[i].assign(values_[i].size(), 0);
    }
    for (int row = 0; row < s_.batch * s_.heads * s_.queries; ++row) add_query(row);
    poison_unread_rows();
  }

  void check() const {
    std::array<Tensor, kCount> results;
    for (int i = 0; i < kCount; ++i) results[i] = Tensor(s_.dtype, tensors_[i].shape(), s_.layout);
    const Tensor stats(accumulator_dtype(s_.dtype), {s_.batch, s_.heads, s_.queries, 2});
    const LandmarkInputs inputs{tensors_[kQ], tensors_[kK],  tensors_[kV], is_mem_,
                                key_mask_,    s_.block_size, s_.scale,     s_.top_k};
    Context context = test_context();
    context.deterministic = s_.deterministic;
    landmark_attention(inputs, {results[kOut], stats}, context);
    landmark_attention_backward(inputs, {results[kOut], stats},
                                {tensors_[kOut], results[kQ], results[kK], results[kV]}, context);
    synchronize();
    for (int i = 0; i < kCount; ++i) {
      SCOPED_TRACE((std::array{"out", "dq", "dk", "dv"}[i]));
      double size = 1;
      for (const double value : expected_[i]) size = std::max(size, std::abs(value));
      const double roundings = s_.dtype == DType::f32 ? 64 : 4;
      EXPECT_TRUE(holds(results[i], expected_[i], roundings * unit_roundoff(s_.dtype) * size));
      EXPECT_TRUE(results[i].gaps_are_untouched());
    }
  }

 private:
  // The input at kOut is the gradient of out. The results at the others are gradients.
  enum { kOut, kQ, kK, kV, kCount };

  bool is_valid(int b, int key) const { return !key_mask_ || key_mask_.get({0, 0, b, key}) != 0; }

  std::vector<Group> groups_of(int b, int position, const auto& logit) const {
    std::vector<Group> groups;
    std::vector<int> open;
    for (int key = 0, count = 0; key <= position; ++key) {
      if (!is_valid(b, key)) continue;
      if (is_mem_ ? is_mem_.get({0, 0, b, key}) == 0 : ++count % s_.block_size != 0) {
        open.push_back(key);
      } else if (key < position && !open.empty()) {
        groups.push_back({std::exchange(open, {}), key});
      }
    }
    if (s_.top_k && *s_.top_k < std::ssize(groups)) {
      std::stable_sort(groups.begin(), groups.end(), [&](const Group& x, const Group& y) {
        return logit(x.gate) > logit(y.gate);
      });
      groups.resize(*s_.top_k);
    }
    for (const int key : open) groups.push_back({{key}, key});
    return groups;
  }

  void add_query(int row) {
    const int head = row / s_.queries;
    const int first_key = head / (s_.heads / s_.kv_heads) * s_.keys;
    const double scale = s_.scale.value_or(1 / std::sqrt(s_.width));
    const auto dot = [&](int of_query, int of_key, int width, int key) {
      const double* x = &values_[of_query][int64_t{row} * width];
      return std::inner_product(x, x + width, &values_[of_key][int64_t{first_key + key} * width],
                                0.0);
    };
    const auto logit = [&](int key) { return scale * dot(kQ, kK, s_.width, key); };
    // Adds to the results on both sides of a product the factor times the input on the other.
    const auto spread = [&](int of_query, int of_key, int width, int key, double factor) {
      for (int c = 0; c < width; ++c) {
        expected_[of_query][row * width + c] +=
            factor * values_[of_key][(first_key + key) * width + c];
        expected_[of_key][(first_key + key) * width + c] +=
            factor * values_[of_query][row * width + c];
      }
    };

    const auto groups = groups_of(head / s_.heads, row % s_.queries + s_.keys - s_.queries, logit);
    if (groups.empty()) {
      return tensors_[kQ].set({head / s_.heads, head % s_.heads, row % s_.queries, 0}, NAN);
    }
    Values gates;
    for (const Group& group : groups) gates.push_back(logit(group.gate));
    const Values outer = softmax(gates);
    Values means(groups.size());
    for (size_t g = 0; g < groups.size(); ++g) {
      Values logits;
      Values slopes;
      for (const int key : groups[g].tokens) {
        logits.push_back(logit(key));
        slopes.push_back(dot(kOut, kV, s_.value_width, key));
      }
      const Values inner = softmax(logits);
      means[g] = std::inner_product(inner.begin(), inner.end(), slopes.begin(), 0.0);
      for (size_t t = 0; t < inner.size(); ++t) {
        const double weight = outer[g] * inner[t];
        spread(kOut, kV, s_.value_width, groups[g].tokens[t], weight);
        spread(kQ, kK, s_.width, groups[g].tokens[t], scale * weight * (slopes[t] - means[g]));
      }
    }
    const double mean = std::inner_product(outer.begin(), outer.end(), means.begin(), 0.0);
    for (size_t g = 0; g < groups.size(); ++g) {
      spread(kQ, kK, s_.width, groups[g].gate, scale * outer[g] * (means[g] - mean));
    }
  }

  /// Masked keys, and the values of landmarks.
  void poison_unread_rows() const {
    for (const int which : {kK, kV}) {
      const Tensor& x = tensors_[which];
      x.fill([&](const Index& at) {
        const bool unread = !is_valid(static_cast<int>(at[0]), static_cast<int>(at[2])) ||
                            (which == kV && is_mem_ && is_mem_.get({0, 0, at[0], at[2]}) != 0);
        return unread ? NAN : x.get(at);
      });
    }
  }

  Setting s_;
  std::array<Tensor, kCount> tensors_;
  Tensor is_mem_;
  Tensor key_mask_;
  std::array<Values, kCount> values_;
  std::array<Values, kCount> expected_;
};

void check(const Setting& setting, std::uint64_t seed = 0) {
  Random random(seed);
  const Example example(setting, random);
  for_each_kernel_set([&] { example.check(); });
}

TEST(Landmark, RegularBlocks) {
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    for (const int width : {64, 128}) {
      check({.dtype = dtype, .queries = 150, .keys = 192, .width = width, .value_width = width});
    }
  }
}

TEST(Landmark, WideHeads) {
  check({.queries = 20, .keys = 160, .width = 136, .value_width = 264, .block_size = 70});
  check({.dtype = DType::f32, .queries = 20, .keys = 90, .width = 130, .block_size = 70});
}

TEST(Landmark, LongBlocksFarApart) {
  check({.queries = 3, .keys = 8400, .landmark_rate = 0.003});
  check({.queries = 3, .keys = 8400, .block_size = 4100, .deterministic = true});
}

TEST(Landmark, RetrievalForOneQuery) {
  check({.heads = 2, .queries = 1, .keys = 700, .block_size = 10, .top_k = 3});
}

TEST(Landmark, RandomSettings) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Setting s;
    s.dtype = random.pick({DType::bf16, DType::f16, DType::f32});
    s.batch = random.between(1, 2);
    s.heads = random.between(1, 2);
    s.kv_heads = random.between(1, s.heads);
    s.keys = random.pick({1, 17, 63, 64, 65, 130, 200});
    s.queries = random.pick({s.keys, s.keys, 1, 20, s.keys + 3});
    s.width = random.pick({8, 19});
    s.value_width = random.pick({8, 5});
    s.block_size = random.pick({16, 33, 64, 65, 100});
    if (random.chance(0.5)) s.landmark_rate = random.pick({0.0, 0.01, 0.05, 0.95, 1.0});
    if (random.chance(0.3)) s.key_rate = random.pick({0.0, 0.5, 0.9});
    if (random.chance(0.2)) s.scale = random.pick({0.0, -0.25});
    if (random.chance(0.3)) s.top_k = random.between(1, 3);
    s.layout = random.pick({Layout::contiguous, Layout::heads_inside, Layout::stepped});
    s.deterministic = random.chance(0.3);
    check(s, seed);
  }
}

TEST(Landmark, RefusesBadArgumentsBeforeWriting) {
  const Tensor x(DType::f32, {1, 1, 2, 1}, {1, 2});
  const Tensor out(DType::f32, {1, 1, 2, 1}, {7, 7});
  const auto attend = [&](const View& is_mem, int64_t block_size, std::optional<int64_t> top_k) {
    landmark_attention({x, x, x, is_mem, {}, block_size, {}, top_k}, {out, {}}, test_context());
  };
  EXPECT_THROW(attend(Tensor(DType::boolean, {3}), 64, {}), std::invalid_argument);
  EXPECT_THROW(attend({}, 1, {}), std::invalid_argument);
  EXPECT_THROW(attend({}, 64, 0), std::invalid_argument);
  EXPECT_TRUE(holds(out, {7, 7}));
}

}  // namespace
}  // namespace attention_grid::test
