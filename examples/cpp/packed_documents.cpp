// Causal, windowed attention over two documents that are packed into one sequence, and its
// gradient.
#include <attention_grid/attention_grid.h>

#include <cstdint>
#include <cstdio>
#include <vector>

namespace ag = attention_grid;

int main() {
  constexpr std::int64_t kLength = 8;
  const auto tokens = [](const std::vector<float>& data, std::int64_t width) {
    return ag::contiguous_view(data.data(), ag::DType::f32, {1, 1, kLength, width});
  };

  // With q = k = 0 and v[j] = j, each output is the mean index of the keys that its query sees.
  const std::vector<float> q(kLength * 4);
  const std::vector<float> k(kLength * 4);
  const std::vector<float> v = {0, 1, 2, 3, 4, 5, 6, 7};
  const std::vector<std::int32_t> ids = {0, 0, 0, 0, 0, 1, 1, 1};

  ag::AttentionInputs inputs;
  inputs.q = tokens(q, 4);
  inputs.k = tokens(k, 4);
  inputs.v = tokens(v, 1);
  inputs.pattern = ag::patterns::window(2) & ag::patterns::documents(ag::contiguous_view(
                                                 ids.data(), ag::DType::i32, {kLength}));

  std::vector<float> out(kLength);
  std::vector<float> stats(kLength * 2);
  ag::AttentionOutputs outputs;
  outputs.out = tokens(out, 1);
  outputs.stats = tokens(stats, 2);
  ag::attention(inputs, outputs);

  const std::vector<float> dout(kLength, 1);
  std::vector<float> dq(q.size());
  std::vector<float> dk(k.size());
  std::vector<float> dv(v.size());
  ag::AttentionGradients gradients;
  gradients.out = tokens(dout, 1);
  gradients.q = tokens(dq, 4);
  gradients.k = tokens(dk, 4);
  gradients.v = tokens(dv, 1);
  ag::attention_backward(inputs, outputs, gradients);

  std::printf("out:");
  for (const float value : out) std::printf(" %.2f", value);
  std::printf("\ndv:");
  for (const float value : dv) std::printf(" %.2f", value);
  std::printf("\n");
}
