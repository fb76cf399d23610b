// Which keys each query sees.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention_grid/view.h"

namespace attention_grid {

/// An expression over visibility rules, kept in postfix order. It refers to the views that it was
/// made from and does not copy their data. The default pattern lets every query see every key.
class Pattern {
 public:
  enum class Kind : std::uint8_t {
    both,     ///< The intersection of the two expressions before it.
    either,   ///< Their union.
    causal,   ///< No arguments.
    window,   ///< Numbers: left, right.
    padding,  ///< Views: key_mask.
  };

  struct Node {
    Kind kind = Kind::causal;
    std::int64_t numbers[2] = {};
    View views[2];
  };

  Pattern() = default;

  /// Throws unless `nodes` is empty or one whole expression.
  explicit Pattern(std::vector<Node> nodes);

  std::span<const Node> nodes() const { return nodes_; }

 private:
  std::vector<Node> nodes_;
};

Pattern operator&(const Pattern& a, const Pattern& b);
Pattern operator|(const Pattern& a, const Pattern& b);

/// The query at position i sees key j when ...
namespace patterns {

/// j <= i.
Pattern causal();

/// i - left <= j <= i + right.
Pattern window(std::int64_t left, std::int64_t right = 0);

/// key_mask[b, j], a boolean [B, Nk].
Pattern padding(const View& key_mask);

}  // namespace patterns
}  // namespace attention_grid
