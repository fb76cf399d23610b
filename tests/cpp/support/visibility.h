// Random patterns, each with its definition pair by pair.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "attention_grid/pattern.h"
#include "support/random.h"
#include "support/tensor.h"

namespace attention_grid::test {

struct Sizes {
  int batch = 1;
  int heads = 1;
  int queries = 1;
  int keys = 1;
};

struct Pair {
  int b;
  int h;
  int row;
  int position;
  int key;
};

struct Visibility {
  Pattern pattern;
  /// The number of branches that hold a pair. It owns the tensors that `pattern` refers to.
  std::function<int(const Pair&)> count = [](const Pair&) { return 1; };
};

/// A formula in postfix order, such as "window global | padding &", with random arguments. The
/// words are &, |, causal, window, prefix, padding, documents, packed, global, buckets, keep,
/// dilated, branches, blocks, selected, neighborhood and mask.
Visibility make_visibility(const std::string& formula, const Sizes& sizes, Random& random);

/// A random formula with this many rules.
std::string random_formula(int rules, Random& random);

/// A mask that broadcasts to the scores: noise, a band or blocks, on a random choice of axes.
Tensor random_mask(const Sizes& sizes, Layout layout, Random& random);

}  // namespace attention_grid::test
