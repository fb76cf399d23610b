// A test case in a few words, and the tensors that it stands for.
#pragma once

#include <ostream>
#include <string>

#include "attention_grid/attention.h"
#include "support/device.h"
#include "support/visibility.h"

namespace attention_grid::test {

struct Case {
  std::uint64_t seed = 0;
  DType dtype = DType::f32;
  int batch = 2;
  int heads = 2;
  int kv_heads = 2;
  int queries = 70;
  int keys = 70;
  int width = 32;
  int value_width = 32;

  /// Words among causal, top_left, mask, kv_lengths, scale, softcap, bias, relative_bias, alibi,
  /// sinks, dropout, lse_gradient, strided (random layouts) and nan (in keys that no query sees).
  std::string options{};
  std::string pattern{};  ///< See make_visibility().

  Sizes sizes() const { return {batch, heads, queries, keys}; }
  bool has(const std::string& option) const;
};

/// Prints an initialiser that reproduces the case.
std::ostream& operator<<(std::ostream& stream, const Case& c);

/// A dtype and sizes near the edges of tiles, small enough for the reference.
Case random_case(std::uint64_t seed);

struct Results {
  Tensor out, lse, stats;
  Tensor q, k, v, bias, relative_bias, sinks;  ///< Gradients.
};

/// The tensors may be refilled or replaced, and `settings` changed, before a run.
struct Instance {
  explicit Instance(const Case& description);

  AttentionInputs inputs() const;
  int position(int b, int row) const;

  /// How many times a pair counts in its row's softmax: 0 when it is hidden.
  int count(int b, int h, int row, int key) const;

  /// Calls attention without asking for stats.
  Results infer(const Context& context = test_context()) const;

  /// Calls attention and attention_backward.
  Results train(const Context& context = test_context()) const;

  Case c;
  Visibility visibility;
  AttentionInputs settings;  ///< Its flags and numbers.
  Tensor q, k, v, mask, kv_lengths, bias, relative_bias, alibi_slopes, sinks, seed;
  Tensor out_gradient, lse_gradient;

 private:
  void make_biases(Random& random);
  void spoil_unseen_keys() const;
  Layout layout(Random& random, bool for_output) const;
  Tensor normal(DType dtype, const Shape& shape, Random& random) const;
  Results forward(bool with_stats, const Context& context) const;
};

}  // namespace attention_grid::test
