// The backward kernel. A block holds one tile of keys and values, and takes it through the tiles of
// queries that see it, with five products for each:
//
//     S = Q K',  dP = dO V'   then, with P and dS in shared memory,
//     dV += P' dO,  dK += dS' Q   in registers, and   dQ += dS K   by atomics.
#pragma once

#include "backend/cuda/common/blocks.h"
#include "backend/cuda/ptx/atomic.h"
#include "backend/cuda/sm80/score_gradients.h"

namespace attention_grid::cuda::sm80 {

inline constexpr int kBackwardWarps = 8;

/// One warp's part of a result that the block's warps divide in `kWarpRows` rows.
template <int kRows, int kColumns, int kWarpRows>
struct WarpPart {
  static constexpr int kM = kRows / kWarpRows / 16;
  static constexpr int kN = kColumns / (kBackwardWarps / kWarpRows) / 8;
  using Result = Sums<kM, kN>;

  AG_DEVICE static int row() { return static_cast<int>(threadIdx.x / 32 % kWarpRows) * 16 * kM; }
  AG_DEVICE static int column() { return static_cast<int>(threadIdx.x / 32 / kWarpRows) * 8 * kN; }
};

template <DType kType>
AG_DEVICE uint32_t finite_or_zero(uint32_t word) {
  if constexpr (kType == DType::f32) return (word & 0x7F800000) == 0x7F800000 ? 0 : word;
  constexpr uint32_t kExponent = kType == DType::bf16 ? 0x7F80 : 0x7C00;
  const uint32_t low = (word & kExponent) == kExponent ? 0 : word & 0xFFFF;
  return (word >> 16 & kExponent) == kExponent ? low : (word & 0xFFFF0000) | low;
}

template <class K>
class BackwardBlock {
 public:
  static constexpr int kThreads = 32 * kBackwardWarps;
  static constexpr int kKeys = backward_keys(K::kVariant);
  static constexpr int kStages = K::kGeneral ? 1 : 2;
  static constexpr int kResident = K::kGeneral && !K::kAnyHeadDim && K::kHeadDim == 64 ? 2 : 1;

  /// What all threads have in common. It lies in shared memory because registers are scarce.
  struct Place {
    int64_t b = 0;
    int32_t first_head = 0;
    int32_t first_key = 0;
    int32_t slice = 0;
    Dropout dropout;
  };

  struct Shared {
    SharedTile<K::kType, kKeys, K::kHeadDim> k;
    SharedTile<K::kType, kKeys, K::kHeadDim> v;
    SharedTile<K::kType, kCell, K::kHeadDim> q[kStages];
    SharedTile<K::kType, kCell, K::kHeadDim> dout[kStages];
    SharedTile<K::kType, kCell, kKeys> probabilities;
    SharedTile<K::kType, kCell, kKeys> gradients;
    QueryTerms terms[kCell];
    uint64_t visible[kKeys / kCell][kCell];
    KeyLabels labels;
    Place place;
  };

  AG_DEVICE explicit BackwardBlock(const BackwardJob& job)
      : job_(job), p_(job.p), shared_(ptx::shared_memory<Shared>()), at_(shared_.place) {}

  AG_DEVICE void run() {
    if (threadIdx.x == 0) shared_.place = find_place();
    __syncthreads();
    Step step{at_.first_head - 1, {}};
    advance(step);
    if (step.tile) {
      if (K::kGeneral && p_.reads_positions()) {
        shared_.labels.fill(p_, at_.dropout, at_.b, at_.first_head, at_.first_key);
      }
      load_terms(step);
      if (!is_sliced()) {
        load_keys(0);
        load_queries(step, 0, 0);
        finish_key_copies();
      }
    }
    for (int stage = 0; step.tile; stage = (stage + 1) % kStages) {
      finish_copies();
      if (!is_sliced() && (K::kGeneral || hides(step))) clear_idle_queries(stage);
      stage_score_gradients(step, stage);
      const Step done = step;
      advance(step);
      __syncthreads();
      if (step.tile) load_terms(step);
      if (kStages == 2 && step.tile) load_queries(step, 1 - stage, 0);
      if (needs_products()) add_key_gradients(stage);
      if (kStages == 1 && step.tile && !is_sliced()) {
        __syncthreads();
        load_queries(step, 0, 0);
      }
      if (needs_products()) add_query_gradient(done);
    }
    if (needs_products()) write_key_gradients();
  }

 private:
  using T = Element<K::kType>;
  using ScorePart = WarpPart<kCell, kKeys, K::kGeneral ? 4 : 2>;
  using KeyPart = WarpPart<kKeys, K::kHeadDim, kKeys / 32>;
  using QueryPart = WarpPart<kCell, K::kHeadDim, 2>;
  using Scores = typename ScorePart::Result;

  /// One tile of queries of one head.
  struct Step {
    int32_t h;
    Tile tile;
  };

  AG_DEVICE Place find_place() const {
    Place at;
    at.first_key = (job_.first_tile + job_.schedule.place(at.b)) * kKeys;
    if constexpr (K::kAnyHeadDim) at.slice = take_axis(at.b, job_.slices);
    at.first_head = take_axis(at.b, p_.heads / job_.fold) * job_.fold;
    if (K::kGeneral && p_.dropout > 0) at.dropout = Dropout(p_.dropout, *p_.seed, at.b);
    return at;
  }

  /// A key that no query sees may be NaN, which a dS of 0 would not keep out of dQ. Clearing every
  /// NaN loses nothing: the stats of the rows that see one are NaN already.
  AG_DEVICE void finish_key_copies() {
    finish_copies();
    shared_.k.template rewrite<kThreads>(
        [](uint32_t /*row*/, uint32_t word) { return finite_or_zero<K::kType>(word); });
  }

  /// Likewise a query that sees nothing, such as padding, would bring its NaN into dK.
  AG_DEVICE void clear_idle_queries(int stage) {
    const auto is_idle = [&](uint32_t row) { return shared_.terms[row].log_sum == kInfinity; };
    if (ptx::ballot(is_idle(ptx::lane()) || is_idle(ptx::lane() + 32)) == 0) return;
    shared_.q[stage].template rewrite<kThreads>(
        [&](uint32_t row, uint32_t word) { return is_idle(row) ? 0 : word; });
    __syncthreads();
  }

  /// Whether the heads are wider than the tiles. Each block then finds S and dP from all slices of
  /// the width, its own last, and the gradients for its own.
  AG_DEVICE bool is_sliced() const { return K::kAnyHeadDim && job_.slices > 1; }
  AG_DEVICE int32_t first_column() const { return K::kAnyHeadDim ? at_.slice * K::kHeadDim : 0; }

  AG_DEVICE bool needs_products() const {
    return !K::kGeneral || job_.biases.summing != Summing::integers;
  }

  AG_DEVICE void advance(Step& step) {
    const Span keys{at_.first_key, at_.first_key + kKeys};
    while (true) {
      step.tile = walk_.next(
          [&](int32_t cell) { return job_.index.cover(p_.plan, at_.b, step.h, cell, keys); });
      if (step.tile || ++step.h == at_.first_head + job_.fold) return;
      walk_ = TileWalk(tiles_of(job_.index.queries_of(p_.plan, at_.b, step.h, keys), kCell));
    }
  }

  AG_DEVICE const int32_t* key_rows() const {
    return row_map(p_.plan.key_rows, p_.plan.keys_in_order, at_.b, at_.first_head);
  }

  AG_DEVICE void load_keys(int32_t column) {
    const int32_t h = at_.first_head / p_.group();
    const int32_t* rows = key_rows();
    const int32_t count = p_.plan.key_count(at_.b, at_.first_head);
    const SlotRows<const T> k(p_.kv.k, at_.b, h, rows, count, p_.head_dim);
    const SlotRows<const T> v(p_.kv.v, at_.b, h, rows, count, p_.value_dim);
    shared_.k.template load_slots<kThreads>(k.from_column(column), at_.first_key);
    shared_.v.template load_slots<kThreads>(v.from_column(column), at_.first_key);
  }

  AG_DEVICE void load_queries(Step step, int stage, int32_t column) {
    const int32_t* rows = row_map(p_.plan.query_rows, p_.plan.queries_in_order, at_.b, step.h);
    const SlotRows<const T> q(p_.q, at_.b, step.h, rows, p_.plan.queries, p_.head_dim);
    const SlotRows<const T> dout(job_.g.out, at_.b, step.h, rows, p_.plan.queries, p_.value_dim);
    const int32_t first = step.tile.index * kCell;
    shared_.q[stage].template load_slots<kThreads>(q.from_column(column), first);
    shared_.dout[stage].template load_slots<kThreads>(dout.from_column(column), first);
  }

  AG_DEVICE void load_terms(Step step) {
    const auto row = static_cast<int32_t>(threadIdx.x % kCell);
    const auto cell = static_cast<int32_t>(threadIdx.x / kCell);
    const int32_t slot = step.tile.index * kCell + row;
    if (cell == kKeys / kCell) {
      ptx::copy_async(ptx::shared_address(&shared_.terms[row]),
                      job_.scratch.terms_of(at_.b, step.h) + slot);
    } else if (cell < kKeys / kCell && hides(step)) {
      shared_.visible[cell][row] =
          keys_seen_by(p_.plan, at_.b, step.h, slot, at_.first_key / kCell + cell);
    }
  }

  /// The rows past the last query have no bias of their own, and one that they borrow may overflow.
  AG_DEVICE bool hides(Step step) const {
    return !step.tile.full || (K::kGeneral && (step.tile.index + 1) * kCell > p_.plan.queries);
  }

  AG_DEVICE void hide_scores(Step step, Scores& scores) const {
    if (!hides(step)) return;
    const int column = ScorePart::column();
    hide(scores, shared_.visible[column / kCell] + ScorePart::row(), column % kCell);
  }

  template <class Queries, class Keys>
  AG_DEVICE static void add_products(Scores& sums, Queries& queries, Keys& keys) {
    multiply<K::kHeadDim>(sums, left_factor<Depth::along>(queries, ScorePart::row()),
                          right_factor<Depth::along>(keys, ScorePart::column()));
  }

  AG_DEVICE void stage_score_gradients(Step step, int stage) {
    Scores scores = {};
    Scores gradients = {};
    const QueryTerms* terms = shared_.terms + ScorePart::row();
    if constexpr (K::kGeneral) {
      for (int32_t turn = 1; turn <= (K::kAnyHeadDim ? job_.slices : 1); ++turn) {
        if (is_sliced()) load_slice(step, (at_.slice + turn) % job_.slices * K::kHeadDim);
        add_products(scores, shared_.q[0], shared_.k);
        if (K::kAnyHeadDim) add_products(gradients, shared_.dout[0], shared_.v);
      }
      differentiate_with_options(step, terms, scores, gradients);
    } else {
      // In this order the exponentials overlap the second product.
      add_products(scores, shared_.q[stage], shared_.k);
      hide_scores(step, scores);
      to_probabilities(scores, terms, job_.scoring.to_log2);
      add_products(gradients, shared_.dout[stage], shared_.v);
      to_logit_gradients(gradients, scores, terms, 1);
      if (hides(step)) clear_hidden(gradients, scores);
    }
    sm80::stage(scores, shared_.probabilities, ScorePart::row(), ScorePart::column());
    sm80::stage(gradients, shared_.gradients, ScorePart::row(), ScorePart::column());
  }

  AG_DEVICE void load_slice(Step step, int32_t column) {
    __syncthreads();
    load_keys(column);
    load_queries(step, 0, column);
    finish_key_copies();
    __syncthreads();
    clear_idle_queries(0);
  }

  AG_DEVICE void differentiate_with_options(Step step, const QueryTerms* terms, Scores& scores,
                                            Scores& gradients) const {
    const Scoring& scoring = job_.scoring;
    const bool consecutive = !p_.plan.key_rows && at_.first_key + kKeys <= p_.plan.keys;
    const Pairs pairs{at_.b,
                      {step.h, step.h},
                      {terms[lane_row()].row, terms[lane_row() + 8].row},
                      shared_.labels,
                      ScorePart::column() + lane_column(),
                      consecutive};
    using Fragment = ScoreFragment<ScorePart::kN>;
    Scores saved = {};
    if (!scoring.bare) p_.mods.apply(scoring, Fragment{p_, pairs, scores, saved});
    hide_scores(step, scores);
    to_probabilities(scores, terms, scoring.to_log2);
    if (!K::kAnyHeadDim) add_products(gradients, shared_.dout[0], shared_.v);

    const uint32_t kept_bits = p_.dropout > 0 ? dropout_bits<ScorePart::kN>(at_.dropout, pairs) : 0;
    if (p_.dropout > 0) drop(gradients, kept_bits);
    to_logit_gradients(gradients, scores, terms, scoring.dropout_gain);
    clear_hidden(gradients, scores);
    if (at_.slice == 0) {
      add_bias_gradients(p_, job_.biases, pairs, gradients);
      if (job_.biases.sinks.sums) add_sink_gradient(job_, step.h, terms, gradients);
    }
    ScoreMods::differentiate(scoring, Fragment{p_, pairs, gradients, saved});
    if (p_.dropout > 0) drop(scores, kept_bits);
  }

  AG_DEVICE void add_key_gradients(int stage) {
    multiply<kCell>(dv_, left_factor<Depth::down>(shared_.probabilities, KeyPart::row()),
                    right_factor<Depth::down>(shared_.dout[stage], KeyPart::column()));
    multiply<kCell>(dk_, left_factor<Depth::down>(shared_.gradients, KeyPart::row()),
                    right_factor<Depth::down>(shared_.q[stage], KeyPart::column()));
  }

  /// With several copies of the sums, each key tile of a launch has its own.
  AG_DEVICE void add_query_gradient(Step step) {
    typename QueryPart::Result dq = {};
    multiply<kKeys>(dq, left_factor<Depth::along>(shared_.gradients, QueryPart::row()),
                    right_factor<Depth::down>(shared_.k, QueryPart::column()));
    const int32_t copy = job_.scratch.copies > 1 ? at_.first_key / kKeys - job_.first_tile : 0;
    float* sums =
        job_.scratch.fragment(copy, at_.b, step.h, step.tile.index * kCell + QueryPart::row(),
                              first_column() + QueryPart::column());
    const int32_t width = K::kAnyHeadDim ? job_.scratch.width : K::kHeadDim;
    for_each_entry(dq, [&](int m, int n, int i) {
      if (i == 0) ptx::add_fragment(sums + 16 * m * width + 128 * n, dq[m][n]);
    });
  }

  AG_DEVICE void write_key_gradients() {
    for_each_entry(dk_, [&](int m, int n, int i) {
      dk_[m][n][i] *= job_.scoring.scale;
      if (K::kGeneral) dv_[m][n][i] *= job_.scoring.dropout_gain;
    });
    __syncthreads();
    write(dk_, job_.g.k, p_.head_dim, shared_.k);
    write(dv_, job_.g.v, p_.value_dim, shared_.v);
  }

  template <class Staging>
  AG_DEVICE void write(const typename KeyPart::Result& sums, const Strided& to, int32_t width,
                       Staging& staging) const {
    const int32_t h = at_.first_head / job_.fold;
    if (K::kType == DType::f32 || to.dtype == DType::f32) {
      const auto rows = SlotRows<float>(to, at_.b, h, key_rows(), p_.plan.keys, width)
                            .from_column(first_column() + KeyPart::column());
      store_floats(
          sums, [&](int row) { return rows.at(at_.first_key + KeyPart::row() + row); },
          rows.columns);
    } else {
      const SlotRows<T> rows(to, at_.b, h, key_rows(), p_.plan.keys, width);
      stage(sums, staging, KeyPart::row(), KeyPart::column());
      __syncthreads();
      staging.template store<kThreads>([&](int row) { return rows.at(at_.first_key + row); },
                                       width);
    }
  }

  const BackwardJob& job_;
  const Problem& p_;
  Shared& shared_;
  const Place& at_;
  TileWalk walk_{Span{}};
  typename KeyPart::Result dk_ = {};
  typename KeyPart::Result dv_ = {};
};

template <DType kType>
int backward_bytes(Variant variant) {
  return with_kernel<kType>(variant, []<class K>(K /*kernel*/) {
    return static_cast<int>(sizeof(typename BackwardBlock<K>::Shared));
  });
}

template <DType kType>
void launch_backward(Variant variant, const BackwardJob& job, Call& call) {
  with_kernel<kType>(variant, [&]<class K>(K /*kernel*/) {
    using Block = BackwardBlock<K>;
    launch_blocks<Block, Block::kThreads, Block::kResident>(job, call);
  });
}

}  // namespace attention_grid::cuda::sm80
