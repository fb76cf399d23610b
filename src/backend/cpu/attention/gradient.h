// The backward pass for one run of panels.
#pragma once

#include "backend/cpu/attention/list_products.h"
#include "backend/cpu/attention/lookahead.h"
#include "backend/cpu/attention/rule.h"

namespace attention_grid::cpu::AG_TARGET {

/// What a run would add to the gradient of k or v, as the two paired operands of a product.
struct KeyTerms {
  Tile factors;  ///< A row for each key slot.
  Tile rows;     ///< Of q or the gradient of out.
};

/// The sums over queries for one KV head of one sequence, to which several runs add.
struct KeySums {
  Strided k;  ///< Of Real, with a row for each key.
  Strided v;
  bool alone;   ///< Set for the only run: k and v are then the gradients, which it overwrites.
  Real* bins;   ///< [head in the group][2R + 1], or null.
  Real* sinks;  ///< [head in the group], or null.
  Strided bias = {};  ///< The gradient of the bias, or a partial sum of it.

  /// If given, a run whose panels all see the same keys leaves its terms for k and v in these two.
  const KeyTerms* later = nullptr;
};

/// The whole blocks of keys that a run meets, and where it writes the gradient of q from them.
struct KvSplit {
  Span slots;
  Strided q;
  bool adds = false;  ///< Whether to add to `q`, which is then of Real.
  bool leads = true;  ///< False if another run counts the terms that each query has once.
  int strand = -1;    ///< If not negative, the run meets only this strand.
  Tile terms =
      {};  ///< If given, it takes the place of `q`, unscaled and with a row for each member.
};

/// Orders the additions of runs that are worked on at once. A run adds to a block of keys only when
/// the run before it has passed that block, so the sums are those of a single thread, bit for bit.
class OrderedReduction {
 public:
  struct alignas(64) Progress {
    int32_t passed;
  };

  static constexpr int32_t kEnd = 0x7FFFFFFF;

  /// For a run that nothing else overlaps.
  OrderedReduction() = default;

  /// `before` is null for the first run. Unless its slots stand for the same keys, it must end
  /// before this run adds anything.
  AG_INLINE OrderedReduction(const Progress* before, Progress* own, bool same_keys)
      : before_(before), own_(own), same_keys_(same_keys) {}

  /// Returns once earlier runs are done with the slots below `slot`.
  void wait(int32_t slot) const;

  /// Tells the next run that this one and all earlier ones are.
  AG_INLINE void pass(int32_t slot) const {
    if (own_ != nullptr) __atomic_store_n(&own_->passed, slot, __ATOMIC_RELEASE);
  }

 private:
  const Progress* before_ = nullptr;
  Progress* own_ = nullptr;
  bool same_keys_ = true;
};

/// Walks the same blocks as the forward pass, with five products for each. The gradient of q is
/// complete at the end of the run; those of k and v are added to KeySums block by block.
///
/// The blocks may be dealt in turn into several *strands*. The gradient of q is then summed over
/// each strand first, so it has the same bits whether one worker or several take them.
class alignas(kCacheLine) Gradient {
 public:
  /// The most queries in a run.
  static constexpr int kMembers = 256;

  Gradient(Arena& arena, const Problem& problem, const Gradients& gradients, const Rule* rule,
           int max_panels, int strands = 1);

  void run(const HeadGroup& head_group, int64_t first_member, const KeySums& sums,
           const OrderedReduction& reduction, const KvSplit& split);

  /// Over all keys.
  AG_INLINE void run(const HeadGroup& head_group, int64_t first_member, const KeySums& sums,
                     const OrderedReduction& reduction = {}) {
    run(head_group, first_member, sums, reduction, {{0, problem_.plan.keys}, gradients_.q});
  }

 private:
  /// The products for k and v sum over this many queries at a time.
  static constexpr int kBand = 64;
  static constexpr int kBandPanels = kBand / kPanel;

  /// q or the gradient of out, in the two forms in which the products need it.
  struct Operand {
    int width;
    Tile rows;     ///< A row for each query, paired across queries.
    Tile columns;  ///< For each panel, a query to a lane.

    AG_INLINE Tile columns_of(int panel) const {
      return columns.from(int64_t{panel} * round_up(width, kLanes));
    }
  };

  void start(int index, const KvSplit& split);
  bool copy_operand(int index, const Rows& rows, const Operand& operand);
  void make_operand(int index, const Operand& operand, bool clear);
  void walk(const Blocks& blocks, int strand, const KeySums& sums,
            const OrderedReduction& reduction);
  void add_strand(bool first);
  void put_aside(const KeyTerms* terms);
  void meet_in_place(const ScoreTile& score_tile, Tile weights, Tile slopes);
  void differentiate(int panel, const ScoreTile& score_tile, Tile weights, Tile slopes);
  void load_block(const HeadGroup& head_group);
  void deliver_block(const HeadGroup& head_group, const KeySums& sums);
  void deliver_zeros(const HeadGroup& head_group, const KeySums& sums, Span slots);
  void meet_band(int first_panel, int panel_count, const Span* parts);
  void meet(int panel, const ScoreTile& score_tile, Tile weights, Tile slopes);
  void finish(int index, const Operand* dq, const KvSplit& split);
  void add_row_gradients(int index, const KeySums& sums, bool leads) const;

  const Problem& problem_;
  const Gradients& gradients_;
  const Rule* rule_;
  TileRule* tile_rule_;
  int max_panels_;
  int strands_;
  int64_t bin_count_;
  Panel* panels_;
  RowTerms* terms_;
  Logits logits_;
  Operand q_;
  Operand dout_;
  Operand dq_;
  Operand strand_sums_;  // The scaled sum of `dq_` over the strands so far.
  Tile k_;
  Tile finite_k_;
  Tile v_;
  Tile dk_;
  Tile dv_;
  Tile weights_;
  Tile slopes_;
  Tile paired_slopes_;
  Tile out_;
  Tile rows_;
  Real* bins_;
  Strided bias_;  // What the gradient of each logit is added to, if anything.
  bool shifts_;   // Whether the bias is one number for all the keys of a row.
  Tile k_operand_ = {};
  Keys keys_;
  Lookahead ahead_;
  ListProducts* in_place_ = nullptr;  // If they suit, in which case
  Tile dq_rows_ = {};                 // this takes the place of `dq_`.
  int count_ = 0;                     // Of the panels.
  int32_t delivered_ = 0;             // The slot after the last block.
  bool summed_ = false;               // Whether dk_ and dv_ hold sums for `keys_` yet.
};

}  // namespace attention_grid::cpu::AG_TARGET
