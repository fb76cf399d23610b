#include "pattern.h"

#include <iterator>
#include <stdexcept>
#include <utility>

#include "module.h"
#include "op.h"

namespace attention_grid::python {
namespace {

constexpr std::size_t kCodesPerNode = 4;

constexpr std::pair<const char*, Pattern::Kind> kKinds[] = {
    {"both", Pattern::Kind::both},           {"either", Pattern::Kind::either},
    {"causal", Pattern::Kind::causal},       {"window", Pattern::Kind::window},
    {"padding", Pattern::Kind::padding},     {"prefix", Pattern::Kind::prefix},
    {"documents", Pattern::Kind::documents}, {"global_tokens", Pattern::Kind::global_tokens},
    {"buckets", Pattern::Kind::buckets},     {"keep", Pattern::Kind::keep},
    {"dilated", Pattern::Kind::dilated},     {"branches", Pattern::Kind::branches},
    {"blocks", Pattern::Kind::blocks},       {"mask", Pattern::Kind::mask},
    {"packed", Pattern::Kind::packed},       {"ragged", Pattern::Kind::ragged},
    {"intervals", Pattern::Kind::intervals},
};

void dense(const Items& tensor_items, const Items& option_items, const Items& results) {
  Reader tensors("to_dense", tensor_items);
  Reader options("to_dense", option_items);
  const Device device = tensors.tensor("like").device;
  const Pattern pattern = read_pattern(tensors, options);
  const View visible = Reader("to_dense", results).tensor("visible");
  launch(tensor_items, device,
         [&](const Context& context) { to_dense(pattern, visible, context); });
}

double share_visible(const Items& tensor_items, const Items& option_items) {
  Reader tensors("density", tensor_items);
  Reader options("density", option_items);
  const Pattern pattern = read_pattern(tensors, options);
  const std::int64_t queries = options.integer("nq");
  const std::int64_t keys = options.integer("nk");
  const std::int64_t batch = options.integer("the batch size");
  const std::int64_t heads = options.integer("heads");
  double share = 0;
  launch(tensor_items, {}, [&](const Context& context) {
    share = density(pattern, queries, keys, batch, heads, context);
  });
  return share;
}

// For XLA, whose calls return nothing. The result is one float64 on the CPU.
void write_density(const Items& tensors, const Items& options, const Items& results) {
  const View share = Reader("density", results).tensor("density");
  if (share.rank != 0 || share.dtype != DType::f64 || share.device != Device{}) {
    throw std::invalid_argument("density: the result must be one float64 on the CPU");
  }
  *static_cast<double*>(share.data) = share_visible(tensors, options);
}

}  // namespace

Pattern read_pattern(Reader& tensors, Reader& options) {
  const std::vector<std::int64_t> codes = options.integers("an argument of the pattern");
  if (codes.empty()) return {};
  constexpr const char* kMalformed = "the pattern's codes do not come from AttentionGrid.patterns";
  if (codes.size() % kCodesPerNode != 0) throw std::invalid_argument(kMalformed);

  std::vector<Pattern::Node> nodes(codes.size() / kCodesPerNode);
  const std::int64_t* code = codes.data();
  for (Pattern::Node& node : nodes) {
    if (code[0] < 0 || code[0] >= std::ssize(kKinds) || code[3] > std::ssize(node.views)) {
      throw std::invalid_argument(kMalformed);
    }
    node.kind = kKinds[code[0]].second;
    node.numbers[0] = code[1];
    node.numbers[1] = code[2];
    for (std::int64_t i = 0; i < code[3]; ++i) {
      node.views[i] = tensors.tensor("a tensor of the pattern");
    }
    code += kCodesPerNode;
  }
  return Pattern(std::move(nodes));
}

void bind_pattern(nb::module_& module) {
  nb::list names;
  for (const auto& kind : kKinds) names.append(kind.first);
  module.attr("PATTERN_KINDS") = nb::tuple(names);
  define(module, "to_dense", &dense);
  module.def("density", [](const nb::tuple& tensors, const nb::tuple& options) {
    return share_visible(tensors, options);
  });
  define(module, "write_density", &write_density);
}

}  // namespace attention_grid::python
