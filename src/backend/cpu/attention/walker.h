// The forward pass for one run of panels.
#pragma once

#include "backend/cpu/attention/lookahead.h"
#include "backend/cpu/attention/tiled.h"

namespace attention_grid::cpu::AG_TARGET {

/// The most panels that share the packing of a block. They stay in the second-level cache.
inline constexpr int kRunPanels = 512 / kPanel;

/// Takes a run of panels through the blocks that they reach, with Tiled, Quantized or Decode.
template <class Kernel>
class alignas(kCacheLine) Walker {
 public:
  AG_INLINE Walker(Arena& arena, const Problem& problem, const Rule* rule, int max_panels)
      : problem_(problem),
        rule_(rule),
        panels_(arena.take<Panel>(max_panels)),
        softmax_(arena.take<Softmax>(max_panels)),
        logits_(arena, problem),
        kernel_(arena, problem, max_panels),
        ahead_(problem) {
    if constexpr (std::is_same_v<Kernel, Tiled>) {
      if (rule != nullptr) kernel_.follow(rule->for_worker(arena, max_panels));
    }
  }

  /// Writes the outputs of up to `most` panels.
  void run(const HeadGroup& head_group, int64_t first_member, int most) {
    [[maybe_unused]] const FlushToZero flush;
    assign(head_group, first_member, most);
    if (!reach_.empty()) walk(0, 1);
    for (int i = 0; i < count_; ++i) finish(i, softmax_[i], reach_.empty() ? kZeros : values(i));
  }

  /// Starts on up to `most` panels, and returns their number.
  int assign(const HeadGroup& head_group, int64_t first_member, int most) {
    count_ = assign_panels(problem_, head_group, first_member, most, panels_);
    reach_ = {};
    for (int i = 0; i < count_; ++i) {
      softmax_[i].reset();
      reach_.include(panels_[i].reach);
    }
    return count_;
  }

  /// Meets one of `splits` equal shares of the blocks.
  void walk(int64_t split, int splits) {
    const Span share = enter(split, splits);
    for (int block = share.begin; block < share.end; ++block) visit(block);
  }

  /// The same in steps: returns the numbers of the blocks to visit().
  Span enter(int64_t split, int splits) {
    blocks_ = rule_ == nullptr ? Blocks(reach_) : rule_->blocks(panels_[0].head_group, reach_);
    if constexpr (std::is_same_v<Kernel, Tiled>)
      kernel_.expect_one_block(rule_ == nullptr && blocks_.count() == 1);
    kernel_.start(panels_, count_);
    return {static_cast<int>(blocks_.count() * split / splits),
            static_cast<int>(blocks_.count() * (split + 1) / splits)};
  }

  void visit(int block) {
    Span parts[kRunPanels];
    if (!keys_.assign(problem_, blocks_[block], panels_, count_, parts)) return;
    kernel_.load_block(keys_, panels_[0].head_group);
    if constexpr (std::is_base_of_v<Tiled, Kernel>) ahead_.follow(block, blocks_, panels_, count_);
    for (int i = 0; i < count_; ++i) {
      if (parts[i].empty()) continue;
      kernel_.meet(i, {panels_[i], keys_, parts[i], &ahead_}, logits_, softmax_[i]);
    }
  }

  AG_INLINE const Panel& panel(int index) const { return panels_[index]; }
  AG_INLINE Kernel& kernel() { return kernel_; }
  AG_INLINE int queries(int panel) const { return panels_[panel].count; }
  AG_INLINE Real unit() const { return logits_.unit(); }
  AG_INLINE const Softmax& softmax(int panel) const { return softmax_[panel]; }

  /// The summed values of a panel after walk(). Valid until the next call.
  AG_INLINE Tile values(int panel) { return kernel_.values(panel, queries(panel)); }

  AG_INLINE void finish(int panel, const Softmax& softmax, Tile values) const {
    finish_rows(problem_, panels_[panel], unit(), softmax, values);
  }

 private:
  const Problem& problem_;
  const Rule* rule_;
  Panel* panels_;
  Softmax* softmax_;
  Logits logits_;
  Kernel kernel_;
  Lookahead ahead_;
  Keys keys_;
  Reach reach_;
  Blocks blocks_{Reach{}};
  int count_ = 0;
};

}  // namespace attention_grid::cpu::AG_TARGET
