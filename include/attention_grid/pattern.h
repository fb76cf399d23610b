// Which keys each query sees.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention_grid/context.h"
#include "attention_grid/view.h"

namespace attention_grid {

/// One axis of a grid of tokens, and the window that patterns::neighborhood takes along it.
struct GridAxis {
  std::int64_t size = 1;
  std::int64_t kernel_size = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  bool causal = false;
};

/// An expression over visibility rules, kept in postfix order. It refers to the views that it was
/// made from and does not copy their data. The default pattern lets every query see every key.
class Pattern {
 public:
  /// The functions in `patterns` say what each rule and its arguments mean.
  enum class Kind : std::uint8_t {
    both,           ///< The intersection of the two expressions before it.
    either,         ///< Their union.
    causal,         ///< No arguments.
    window,         ///< Numbers: left, right.
    padding,        ///< Views: key_mask.
    prefix,         ///< Numbers: length. Or views: lengths.
    documents,      ///< Views: ids.
    global_tokens,  ///< Views: is_global.
    buckets,        ///< Views: q_ids, k_ids.
    keep,           ///< Views: q_keep, k_keep.
    dilated,        ///< One branch. Numbers: segment_size, rate. Views: origins (optional).
    branches,       ///< The two expressions before it; a pair counts once for each that holds it.
    blocks,         ///< Numbers: block_size. Views: layout.
    mask,           ///< Views: mask.
    packed,         ///< Views: offsets.
    ragged,         ///< Numbers: left, right. Views: q_offsets, k_offsets.
    intervals,      ///< Views: begin, end.
    selected,       ///< Numbers: block_size. Views: indices.
    neighborhood,   ///< Axes.
  };

  struct Node {
    Kind kind = Kind::causal;
    std::int64_t numbers[2] = {};
    View views[2];
    std::vector<GridAxis> axes = {};
  };

  Pattern() = default;

  /// Throws unless `nodes` is empty or one whole expression with no `branches` under an `either`.
  explicit Pattern(std::vector<Node> nodes);

  std::span<const Node> nodes() const { return nodes_; }

 private:
  std::vector<Node> nodes_;
};

Pattern operator&(const Pattern& a, const Pattern& b);
Pattern operator|(const Pattern& a, const Pattern& b);

/// Writes `visible` [B, H, Nq, Nk], with query row r at position r + Nk - Nq. As a boolean it says
/// whether each pair is visible; as f32 or f64, how many branches hold it.
void to_dense(const Pattern& pattern, const View& visible, const Context& context = {});

/// The share of all pairs that are visible, or 0 if there are none. The pattern's tensors must be
/// on the CPU. It counts from the plan, so a structured pattern of one branch takes linear time.
double density(const Pattern& pattern, std::int64_t queries, std::int64_t keys,
               std::int64_t batch = 1, std::int64_t heads = 1, const Context& context = {});

/// The query in row r, at position i, sees key j when ...
///
/// Flags are boolean; ids, lengths and offsets are i32 or i64. A B or H axis may have size 1, and
/// leading ones may be left out. A position outside the keys has no id and no flag, and a negative
/// one has no block.
namespace patterns {

/// j <= i.
Pattern causal();

/// i - left <= j <= i + right.
Pattern window(std::int64_t left, std::int64_t right = 0);

/// j < length.
Pattern prefix(std::int64_t length);

/// j < lengths[b], for lengths [B].
Pattern prefix(const View& lengths);

/// key_mask[b, j], for key_mask [B, Nk].
Pattern padding(const View& key_mask);

/// ids[b, i] == ids[b, j], for ids [B, Nk] in any order.
Pattern documents(const View& ids);

/// offsets[b, s] <= i, j < offsets[b, s + 1] for some s; offsets [B, S + 1] never fall.
Pattern packed(const View& offsets);

/// For some s, q_offsets[b, s] <= r < q_offsets[b, s + 1], j lies likewise between k_offsets, and
/// p - left <= j <= p + right. The last query of each sequence sits at its last key: p = r +
/// k_offsets[b, s + 1] - q_offsets[b, s + 1]. Both offsets are [B, S + 1] and never fall.
Pattern ragged(const View& q_offsets, const View& k_offsets, std::int64_t left = INT64_MAX,
               std::int64_t right = INT64_MAX);

/// begin[b, h, r] <= j < end[b, h, r], for any integers [B, H, Nq].
Pattern intervals(const View& begin, const View& end);

/// is_global[b, i] or is_global[b, j], for is_global [B, Nk].
Pattern global_tokens(const View& is_global);

/// q_ids[b, h, r] == k_ids[b, h, j], for q_ids [B, H, Nq] and k_ids [B, H, Nk].
Pattern buckets(const View& q_ids, const View& k_ids);

/// q_keep[b, h, r] and k_keep[b, h, j], for q_keep [B, H, Nq] and k_keep [B, H, Nk].
Pattern keep(const View& q_keep, const View& k_keep);

/// i / segment_size == j / segment_size, and i % segment_size and j % segment_size both equal h
/// modulo `rate`. With `origins` [B], i and j count from origins[b] and earlier tokens are hidden.
Pattern dilated(std::int64_t segment_size, std::int64_t rate, const View& origins = {});

/// Several branches under one softmax, in which a pair counts once for each branch that holds it.
/// They can be intersected with other patterns but not united.
Pattern dilated(std::span<const std::int64_t> segment_sizes, std::span<const std::int64_t> rates,
                const View& origins = {});

/// layout[b, h, i / block_size, j / block_size], for a layout that covers every position and key.
Pattern blocks(const View& layout, std::int64_t block_size);

/// j / block_size is among indices[b, h, r, :], for integers [B, H, Nq, K] in any order. -1 is an
/// empty slot, and a repeat counts once.
Pattern selected(const View& indices, std::int64_t block_size = 1);

/// The Nk tokens lie row-major on a grid of one to three axes, and j is near i on each. There, the
/// positions that agree modulo `dilation` form a line of length L. With kernel size k and stride s,
/// index x of a line sees k consecutive ones from clamp(min(x / s * s + s / 2, L - 1) - k / 2, 0,
/// L - k). On a causal axis it sees y <= x with min(x / s * s + s - 1, L - 1) - y < k.
Pattern neighborhood(std::span<const GridAxis> axes);

/// mask[b, h, r, j], for a mask that broadcasts to [B, H, Nq, Nk].
Pattern from_mask(const View& mask);

}  // namespace patterns
}  // namespace attention_grid
