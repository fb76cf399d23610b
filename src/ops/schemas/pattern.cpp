// Patterns as arguments, and the ops that inspect them.
#include <iterator>
#include <stdexcept>
#include <utility>

#include "core/check.h"
#include "ops/schemas/schema.h"

namespace attention_grid::schema {
namespace {

constexpr std::size_t kCodesPerNode = 4;

constexpr std::pair<const char*, Pattern::Kind> kKinds[] = {
    {"both", Pattern::Kind::both},
    {"either", Pattern::Kind::either},
    {"causal", Pattern::Kind::causal},
    {"window", Pattern::Kind::window},
    {"padding", Pattern::Kind::padding},
    {"prefix", Pattern::Kind::prefix},
    {"documents", Pattern::Kind::documents},
    {"global_tokens", Pattern::Kind::global_tokens},
    {"buckets", Pattern::Kind::buckets},
    {"keep", Pattern::Kind::keep},
    {"dilated", Pattern::Kind::dilated},
    {"branches", Pattern::Kind::branches},
    {"blocks", Pattern::Kind::blocks},
    {"mask", Pattern::Kind::mask},
    {"packed", Pattern::Kind::packed},
    {"ragged", Pattern::Kind::ragged},
    {"intervals", Pattern::Kind::intervals},
    {"selected", Pattern::Kind::selected},
    {"neighborhood", Pattern::Kind::neighborhood},
};

// Codes of this kind are no node. They hold two more numbers for the node that follows.
constexpr std::int64_t kNumbers = std::ssize(kKinds);
constexpr std::size_t kNumbersPerAxis = 6;

// `like` gives the shape and the device of the result.
const Definition kToDense("to_dense", [](Op& op) {
  View like, visible;
  Pattern pattern;
  const Input pairs = op.input("like", like, 4);
  op.pattern(pattern);
  op.result("visible", visible, pairs.like());
  op.run([&](const Context& context) { to_dense(pattern, visible, context); });
});

const Definition kDensity("density", [](Op& op) {
  Pattern pattern;
  std::int64_t queries = 0, keys = 0, batch = 1, heads = 1;
  View share;
  op.pattern(pattern);
  op.option("nq", queries);
  op.option("nk", keys);
  op.option("batch", batch);
  op.option("heads", heads);
  op.result("density", share, {DType::f64});
  op.run([&](const Context& context) {
    const Strided result = Checker("density", {}).output("density", share, {DType::f64}, {});
    *static_cast<double*>(result.data) = density(pattern, queries, keys, batch, heads, context);
  });
});

}  // namespace

std::vector<std::string> pattern_kinds() {
  std::vector<std::string> names;
  for (const auto& kind : kKinds) names.emplace_back(kind.first);
  names.emplace_back("numbers");
  return names;
}

void Op::pattern(Pattern& pattern) {
  using Codes = std::vector<std::int64_t>;
  const auto& codes =
      std::get<Codes>(next_option("pattern", Schema::Option::Type::pattern, Codes{}));
  if (codes.empty()) return;
  constexpr const char* kMalformed = "the pattern's codes do not come from AttentionGrid.patterns";
  if (codes.size() % kCodesPerNode != 0) throw std::invalid_argument(kMalformed);

  std::vector<Pattern::Node> nodes;
  nodes.reserve(codes.size() / kCodesPerNode);
  Codes numbers;
  for (std::size_t start = 0; start < codes.size(); start += kCodesPerNode) {
    const std::int64_t* code = &codes[start];
    if (code[0] == kNumbers) {
      numbers.insert(numbers.end(), {code[1], code[2]});
      continue;
    }
    Pattern::Node& node = nodes.emplace_back();
    if (code[0] < 0 || code[0] >= std::ssize(kKinds) || code[3] > std::ssize(node.views)) {
      throw std::invalid_argument(kMalformed);
    }
    node.kind = kKinds[code[0]].second;
    node.numbers[0] = code[1];
    node.numbers[1] = code[2];
    for (std::int64_t i = 0; i < code[3]; ++i) input("pattern", node.views[i], 0);
    if (numbers.size() % kNumbersPerAxis != 0) throw std::invalid_argument(kMalformed);
    for (std::size_t i = 0; i < numbers.size(); i += kNumbersPerAxis) {
      node.axes.push_back(
          {numbers[i], numbers[i + 1], numbers[i + 2], numbers[i + 3], numbers[i + 4] != 0});
    }
    numbers.clear();
  }
  if (!numbers.empty()) throw std::invalid_argument(kMalformed);
  pattern = Pattern(std::move(nodes));
}

}  // namespace attention_grid::schema
