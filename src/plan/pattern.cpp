#include "attention_grid/pattern.h"

#include <stdexcept>
#include <string>
#include <utility>

#include "plan/mask_expr.h"

namespace attention_grid {
namespace {

using Kind = Pattern::Kind;

// More than the most branches of the most rules need. It keeps the time to build a pattern short.
constexpr std::size_t kMaxNodes = 4096;

void require_positive(const char* rule, const char* argument, int64_t value) {
  if (value > 0) return;
  throw std::invalid_argument(std::string(rule) + ": " + argument + " must be positive, got " +
                              std::to_string(value));
}

void check_axes(const std::vector<GridAxis>& axes) {
  const auto fail = [](const std::string& text) {
    throw std::invalid_argument("neighborhood: " + text);
  };
  if (axes.empty() || axes.size() > 3)
    fail("shape must have 1 to 3 axes, got " + std::to_string(axes.size()));
  int64_t tokens = 1;
  for (const GridAxis& axis : axes) {
    require_positive("neighborhood", "each of shape", axis.size);
    require_positive("neighborhood", "kernel_size", axis.kernel_size);
    require_positive("neighborhood", "stride", axis.stride);
    require_positive("neighborhood", "dilation", axis.dilation);
    if (axis.size > kMaxLength / tokens)
      fail("shape must hold at most " + std::to_string(kMaxLength) + " tokens");
    tokens *= axis.size;
    if (axis.kernel_size > axis.size / axis.dilation) {
      fail("kernel_size * dilation must be at most the size of their axis, got " +
           std::to_string(axis.kernel_size) + " * " + std::to_string(axis.dilation) +
           " on an axis of " + std::to_string(axis.size));
    }
    if (axis.stride > axis.kernel_size) {
      fail("stride must be at most kernel_size, got " + std::to_string(axis.stride) + " and " +
           std::to_string(axis.kernel_size));
    }
  }
}

void check_numbers(const Pattern::Node& node) {
  if (node.kind > Kind::neighborhood) {
    throw std::invalid_argument("Pattern: a node's kind must be one of Pattern::Kind, got " +
                                std::to_string(static_cast<int>(node.kind)));
  }
  if (node.kind == Kind::blocks) require_positive("blocks", "block_size", node.numbers[0]);
  if (node.kind == Kind::selected) require_positive("selected", "block_size", node.numbers[0]);
  if (node.kind == Kind::neighborhood) check_axes(node.axes);
  if (node.kind == Kind::dilated) {
    require_positive("dilated", "segment_size", node.numbers[0]);
    require_positive("dilated", "rate", node.numbers[1]);
  }
}

Pattern rule(Kind kind, const View& first, const View& second = {}, int64_t number = 0,
             int64_t other_number = 0) {
  return Pattern({{kind, {number, other_number}, {first, second}}});
}

Pattern join(const Pattern& a, const Pattern& b, Kind kind) {
  std::vector<Pattern::Node> nodes(a.nodes().begin(), a.nodes().end());
  nodes.insert(nodes.end(), b.nodes().begin(), b.nodes().end());
  nodes.emplace_back().kind = kind;
  return Pattern(std::move(nodes));
}

// The default pattern as a rule, so that a union with it is checked like any other.
Pattern spelled_out(const Pattern& pattern) {
  return pattern.nodes().empty() ? patterns::window(INT64_MAX, INT64_MAX) : pattern;
}

}  // namespace

Pattern::Pattern(std::vector<Node> nodes) : nodes_(std::move(nodes)) {
  constexpr const char* kMalformed = "Pattern: nodes must be one whole expression in postfix order";
  if (nodes_.size() > kMaxNodes) {
    throw std::invalid_argument("Pattern: a pattern must have at most " +
                                std::to_string(kMaxNodes) + " nodes (rules and operators), got " +
                                std::to_string(nodes_.size()));
  }
  std::vector<bool> branched;  // For each operand on the stack.
  for (const Node& node : nodes_) {
    check_numbers(node);
    if (!is_operator(node.kind)) {
      branched.push_back(false);
      continue;
    }
    if (branched.size() < 2) throw std::invalid_argument(kMalformed);
    const bool inherited = branched.back() || branched[branched.size() - 2];
    if (inherited && node.kind == Kind::either) {
      throw std::invalid_argument(
          "Pattern: several dilated branches can be intersected (&) but not united (|), because a "
          "pair counts once for each branch that holds it");
    }
    branched.pop_back();
    branched.back() = inherited || node.kind == Kind::branches;
  }
  if (branched.size() > 1) throw std::invalid_argument(kMalformed);
}

Pattern operator&(const Pattern& a, const Pattern& b) {
  if (a.nodes().empty()) return b;
  if (b.nodes().empty()) return a;
  return join(a, b, Kind::both);
}

Pattern operator|(const Pattern& a, const Pattern& b) {
  return join(spelled_out(a), spelled_out(b), Kind::either);
}

namespace patterns {

Pattern causal() { return rule(Kind::causal, {}); }
Pattern window(int64_t left, int64_t right) { return rule(Kind::window, {}, {}, left, right); }
Pattern prefix(int64_t length) { return rule(Kind::prefix, {}, {}, length); }
Pattern prefix(const View& lengths) { return rule(Kind::prefix, lengths); }
Pattern padding(const View& key_mask) { return rule(Kind::padding, key_mask); }
Pattern documents(const View& ids) { return rule(Kind::documents, ids); }
Pattern packed(const View& offsets) { return rule(Kind::packed, offsets); }
Pattern global_tokens(const View& is_global) { return rule(Kind::global_tokens, is_global); }
Pattern buckets(const View& q_ids, const View& k_ids) { return rule(Kind::buckets, q_ids, k_ids); }
Pattern keep(const View& q_keep, const View& k_keep) { return rule(Kind::keep, q_keep, k_keep); }
Pattern intervals(const View& begin, const View& end) { return rule(Kind::intervals, begin, end); }
Pattern from_mask(const View& mask) { return rule(Kind::mask, mask); }

Pattern ragged(const View& q_offsets, const View& k_offsets, int64_t left, int64_t right) {
  return rule(Kind::ragged, q_offsets, k_offsets, left, right);
}

Pattern selected(const View& indices, int64_t block_size) {
  return rule(Kind::selected, indices, {}, block_size);
}

Pattern neighborhood(std::span<const GridAxis> axes) {
  return Pattern({{Kind::neighborhood, {}, {}, {axes.begin(), axes.end()}}});
}

Pattern blocks(const View& layout, int64_t block_size) {
  return rule(Kind::blocks, layout, {}, block_size);
}

Pattern dilated(int64_t segment_size, int64_t rate, const View& origins) {
  return rule(Kind::dilated, origins, {}, segment_size, rate);
}

Pattern dilated(std::span<const int64_t> segment_sizes, std::span<const int64_t> rates,
                const View& origins) {
  if (rates.empty() || rates.size() != segment_sizes.size()) {
    throw std::invalid_argument(
        "dilated: segment_sizes and rates must have the same positive length, got " +
        std::to_string(segment_sizes.size()) + " and " + std::to_string(rates.size()));
  }
  if (rates.size() > kMaxBranches) {
    throw std::invalid_argument("dilated: rates must have at most " + std::to_string(kMaxBranches) +
                                " entries, got " + std::to_string(rates.size()));
  }
  Pattern all = dilated(segment_sizes[0], rates[0], origins);
  for (std::size_t i = 1; i < rates.size(); ++i) {
    all = join(all, dilated(segment_sizes[i], rates[i], origins), Kind::branches);
  }
  return all;
}

}  // namespace patterns
}  // namespace attention_grid
