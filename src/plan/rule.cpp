// Checks the arguments of each kind of rule. Values on a device are clamped where they are read.
#include "core/broadcast.h"
#include "core/chunk.h"
#include "plan/mask_expr.h"

namespace attention_grid {
namespace {

/// Whether `size` indices lie within [-1, limit). Only signs are combined, so it runs on vectors.
template <class Index>
bool all_within(const Index* indices, int64_t step, int64_t size, int64_t limit) {
  using Bits = std::make_unsigned_t<Index>;
  Bits signs = 0;
  for (int64_t i = 0; i < size; ++i) {
    const Bits shifted = static_cast<Bits>(indices[i * step]) + 1;
    signs |= shifted | (static_cast<Bits>(limit) - shifted);
  }
  return static_cast<Index>(signs) >= 0;
}

class RuleReader {
 public:
  RuleReader(const Pattern::Node& node, const Scores& scores, const Checker& check)
      : node_(node),
        scores_(scores),
        check_(check),
        keys_(static_cast<int32_t>(scores.extents.columns)),
        batch_(Axis::batch(scores.extents.batch)),
        heads_(Axis::head("H", scores.extents.heads)) {}

  Rule read() const {
    using Kind = Pattern::Kind;
    switch (node_.kind) {
      case Kind::causal:
        return {Rule::Kind::band, keys_, {kMaxLength, 0}, {}, {}};
      case Kind::window:
        return make(Rule::Kind::band, {});
      case Kind::prefix:
        return make(Rule::Kind::prefix, per_sequence("the lengths of prefix"));
      case Kind::dilated:
        return make(Rule::Kind::dilated, per_sequence("the origins of dilated"));
      case Kind::padding:
        return make(Rule::Kind::keep, {}, per_position("the key_mask of padding", kBoolean));
      case Kind::global_tokens:
        return make(Rule::Kind::global, per_position("is_global of global_tokens", kBoolean));
      case Kind::documents: {
        const Strided ids = per_position("the ids of documents", kIntegers);
        return make(Rule::Kind::documents, ids, ids);
      }
      case Kind::buckets:
        return per_head(Rule::Kind::buckets, "q_ids of buckets", "k_ids of buckets", kIntegers);
      case Kind::keep:
        return per_head(Rule::Kind::keep, "q_keep of keep", "k_keep of keep", kBoolean);
      case Kind::packed:
        return packed();
      case Kind::ragged:
        return ragged();
      case Kind::intervals:
        return make(Rule::Kind::intervals, per_query("begin of intervals", 0, kIntegers),
                    per_query("end of intervals", 1, kIntegers));
      case Kind::blocks:
        return blocks();
      case Kind::selected:
        return selected();
      default:
        return mask();
    }
  }

 private:
  int32_t number(int index) const {
    return static_cast<int32_t>(clamped<int64_t>(node_.numbers[index], -kMaxLength, kMaxLength));
  }

  Rule make(Rule::Kind kind, const Strided& first, const Strided& second = {}) const {
    return {kind, keys_, {number(0), number(1)}, first, second};
  }

  // How many batch entries of `tensor` can be read and differ.
  int64_t checkable(const Strided& tensor) const {
    if (!check_.on_host() || !tensor) return 0;
    return tensor.batch == 0 ? lesser<int64_t>(batch_.size, 1) : batch_.size;
  }

  Strided per_sequence(const char* name) const {
    if (!node_.views[0]) return {};
    const Strided counts = check_.broadcast(name, node_.views[0], kIntegers, {batch_});
    for (int64_t b = 0; b < checkable(counts); ++b) {
      if (counts.integer(b, 0) < 0) {
        check_.fail(name, "not be negative", std::to_string(counts.integer(b, 0)));
      }
    }
    return counts;
  }

  Strided per_position(const char* name, DTypes dtypes) const {
    return check_.broadcast(name, node_.views[0], dtypes, {batch_, Axis::column("Nk", keys_)}, 1);
  }

  Strided per_query(const char* name, int view, DTypes dtypes) const {
    const Axis queries = Axis::column("Nq", scores_.extents.rows);
    return check_.broadcast(name, node_.views[view], dtypes, {batch_, heads_, queries}, 1);
  }

  Rule per_head(Rule::Kind kind, const char* q_name, const char* k_name, DTypes dtypes) const {
    const Axis keys = Axis::column("Nk", keys_);
    return make(kind, per_query(q_name, 0, dtypes),
                check_.broadcast(k_name, node_.views[1], dtypes, {batch_, heads_, keys}, 1));
  }

  // Sets the rule's `offset_count`, or holds the view to it if it is set.
  Strided offsets(const char* name, const View& view, const char* axis, int64_t tokens,
                  Rule& rule) const {
    const Axis entries =
        Axis::column("S+1", rule.offset_count > 0 ? rule.offset_count : Axis::kAny);
    const Strided result = check_.broadcast(name, view, kIntegers, {batch_, entries}, 1);
    const int64_t count = view.shape[view.rank - 1];
    if (count < 1 || count > kMaxLength) {
      check_.fail(name, "have between 1 and " + std::to_string(kMaxLength) + " entries",
                  std::to_string(count));
    }
    rule.offset_count = static_cast<int32_t>(count);
    for (int64_t b = 0; b < checkable(result); ++b) {
      for (int64_t index = 0, last = 0; index < count; ++index) {
        const int64_t offset = result.integer(b, 0, 0, index);
        if (offset < last || offset > tokens) {
          check_.fail(name,
                      std::string("never fall and stay between 0 and ") + axis + "=" +
                          std::to_string(tokens),
                      std::to_string(offset) + " at index " + std::to_string(index));
        }
        last = offset;
      }
    }
    return result;
  }

  Rule packed() const {
    Rule rule = make(Rule::Kind::packed, {});
    rule.first = offsets("the offsets of packed", node_.views[0], "Nk", keys_, rule);
    return rule;
  }

  Rule ragged() const {
    Rule rule = make(Rule::Kind::ragged, {});
    rule.first = offsets("q_offsets of ragged", node_.views[0], "Nq", scores_.extents.rows, rule);
    rule.second = offsets("k_offsets of ragged", node_.views[1], "Nk", keys_, rule);
    return rule;
  }

  Rule blocks() const {
    constexpr const char* kName = "the layout of blocks";
    const View& view = node_.views[0];
    const Strided layout = check_.broadcast(
        kName, view, kBoolean, {batch_, heads_, Axis::row("rows"), Axis::column("columns")}, 2);
    const int64_t rows =
        ceil_div<int64_t>(scores_.top_left ? scores_.extents.rows : keys_, number(0));
    const int64_t columns = ceil_div(keys_, number(0));
    if (view.shape[view.rank - 2] < rows || view.shape[view.rank - 1] < columns) {
      check_.fail(kName,
                  "have at least " + std::to_string(rows) + " rows and " + std::to_string(columns) +
                      " columns, to cover every position and key",
                  describe_shape(view));
    }
    return make(Rule::Kind::blocks, layout);
  }

  Rule selected() const {
    constexpr const char* kName = "the indices of selected";
    const View& view = node_.views[0];
    const Axis queries = Axis::row("Nq", scores_.extents.rows);
    Rule rule = make(
        Rule::Kind::selected,
        check_.broadcast(kName, view, kIntegers, {batch_, heads_, queries, Axis::column("K")}, 2));
    rule.numbers[1] = check_.within("the last axis of the indices of selected",
                                    view.shape[view.rank - 1], 0, kMaxLength);
    const Strided& indices = rule.first;
    const int64_t count = ceil_div(keys_, number(0));
    const Extents own =
        own_extents(indices, {checkable(indices), heads_.size, queries.size, rule.numbers[1]});
    for (int64_t row = 0; checkable(indices) > 0 && heads_.size > 0 && row < own.row_count();
         ++row) {
      const RowIndex at(own, row);
      if (own.columns == 0 ||
          (indices.dtype == DType::i32 ? all_within(indices.at<int32_t>(at.b, at.h, at.i),
                                                    indices.column, own.columns, count)
                                       : all_within(indices.at<int64_t>(at.b, at.h, at.i),
                                                    indices.column, own.columns, count))) {
        continue;
      }
      int64_t low = -1;
      int64_t high = -1;
      for (int64_t i = 0; i < own.columns; ++i) {
        low = lesser(low, indices.integer(at.b, at.h, at.i, i));
        high = greater(high, indices.integer(at.b, at.h, at.i, i));
      }
      check_.fail(kName,
                  "be at least -1 and below ceil(Nk / block_size) = " + std::to_string(count),
                  std::to_string(low < -1 ? low : high) + " in row " + std::to_string(at.i));
    }
    return rule;
  }

  // A mask that is alike for all queries, or for all keys, only drops tokens.
  Rule mask() const {
    Strided flags = check_.broadcast(
        "mask", node_.views[0], kBoolean,
        {batch_, heads_, Axis::row("Nq", scores_.extents.rows), Axis::column("Nk", keys_)});
    if (flags.row == 0) return make(Rule::Kind::keep, {}, flags);
    if (flags.column != 0) return make(Rule::Kind::mask, flags);
    flags.column = flags.row;
    return make(Rule::Kind::keep, flags);
  }

  const Pattern::Node& node_;
  const Scores& scores_;
  const Checker& check_;
  int32_t keys_;
  Axis batch_;
  Axis heads_;
};

}  // namespace

std::vector<Rule> read_axes(const Pattern::Node& node, const Scores& scores, const Checker& check) {
  int64_t inner = 1;
  for (const GridAxis& axis : node.axes) inner *= axis.size;
  if (inner != scores.extents.columns) {
    check.fail("the shape of neighborhood",
               "hold Nk=" + std::to_string(scores.extents.columns) + " tokens",
               std::to_string(inner));
  }
  const auto narrow = [](int64_t x) { return static_cast<int32_t>(x); };
  std::vector<Rule> rules;
  for (const GridAxis& axis : node.axes) {
    inner /= axis.size;
    rules.push_back({Rule::Kind::axis,
                     narrow(scores.extents.columns),
                     {narrow(axis.size), narrow(inner), narrow(axis.kernel_size),
                      narrow(axis.stride), narrow(axis.dilation), axis.causal ? 1 : 0},
                     {},
                     {}});
  }
  return rules;
}

Rule read_rule(const Pattern::Node& node, const Scores& scores, const Checker& check) {
  return RuleReader(node, scores, check).read();
}

}  // namespace attention_grid
