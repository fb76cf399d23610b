// Divides the backward pass among workers, so that every sum has one order whatever their number.
//
// A *chain* is all the runs of queries that add to one KV head of one sequence. A *team* is all the
// chains that add to the same entries of a broadcast bias; they go one after another, and a large
// team is cut into shards with sums of their own. Workers take
// whole teams while there is one for each, and share the runs of the last few through an
// OrderedReduction. Where few queries see many keys, there are too few of either, and chains are
// cut along the keys. Under a Selection, runs meet the keys in no common order, so a chain is cut
// into *parts* with sums of their own instead.
#include "backend/cpu/attention/entry.h"
#include "backend/cpu/attention/gradient.h"
#include "backend/cpu/attention/selection.h"
#include "backend/cpu/tangent/entry.h"
#include "backend/cpu/tangent/gradient.h"
#include "core/broadcast.h"
#include "core/scratch.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// Keys are cleared and written out in stretches of this many.
constexpr int kStretch = 256;

struct Chain {
  int64_t b;
  int32_t kv_head;
};

class Backward {
 public:
  Backward(const Problem& problem, const Gradients& gradients, const Rule* rule, bool adds,
           Call& call, const TangentProblem* tangent = nullptr)
      : p_(problem),
        g_(gradients),
        rule_(rule),
        adds_(adds),
        call_(call),
        tangent_(tangent),
        head_groups_(problem),
        head_group_runs_(p_.plan.selection
                             ? chunk_count(p_.plan)
                             : ceil_div<int64_t>(head_groups_.members, run_members())),
        runs_(head_group_runs_ * (head_groups_.group / head_groups_.fold)),
        panels_(p_.plan.selection
                    ? job_panels(p_, Gradient::kMembers)
                    : static_cast<int>(ceil_div(head_groups_.members, head_group_runs_ * kPanel))),
        parts_(part_count()),
        team_batch_(g_.bias && g_.bias.batch == 0 ? p_.batch : 1),
        team_heads_(g_.bias && g_.bias.head == 0 ? p_.kv_heads : 1),
        stretches_(is_direct() ? 0 : ceil_div(p_.plan.keys, kStretch)),
        bins_(g_.relative_bias ? 2 * int64_t{p_.mods.radius} + 1 : 0) {}

  void run() {
    if (p_.plan.selection.choices != 0 && g_.q.dtype != kRealDType) {
      whole_.q = allocate_tensor(
          kRealDType, {p_.batch, p_.heads, p_.plan.queries, round_up(p_.head_dim, kLanes)}, call_);
    }
    if (splits_ > 1) {
      run_splits();
    } else if (parts_ > 1) {
      run_parts();
    } else {
      run_teams();
    }
    add_up(sums_of_bins_, p_.batch, bins_, g_.relative_bias);
    add_up(sums_of_sinks_, splits_ * parts_ * p_.batch, g_.sinks ? 1 : 0, g_.sinks);
  }

 private:
  /// The most queries in a run, which depends on the shape alone. Where long runs are too few for
  /// many cores, they are shortened as far as costs under 3% of the work.
  int run_members() const {
    constexpr int64_t kWantedTasks = 64;
    const int64_t runs = ceil_div<int64_t>(head_groups_.members, Gradient::kMembers);
    if (runs <= 2 || head_groups_.count * runs >= kWantedTasks) return Gradient::kMembers;
    return p_.head_dim <= 64 ? Gradient::kMembers / 2 : Gradient::kMembers / 4 * 3;
  }

  /// It depends on the shape alone. Splits must have no sum in common: neither that of a bias nor,
  /// where the heads of a group order the keys differently, those of k and v.
  int32_t split_length() const {
    constexpr int64_t kWantedTasks = 32;
    constexpr int64_t kShortestSplit = 768;
    const int64_t chains = p_.batch * p_.kv_heads;
    const bool disjoint =
        !g_.bias && !g_.relative_bias && (p_.group() == 1 || p_.plan.key_rows.head == 0);
    if (rule_ != nullptr || p_.plan.selection || !disjoint || chains * runs_ >= kWantedTasks)
      return p_.plan.keys;
    const int64_t shortest = greater(kShortestSplit, int64_t{8} * p_.group() * p_.plan.queries);
    const auto splits =
        clamped<int64_t>(p_.plan.keys / shortest, 1, ceil_div(kWantedTasks, chains));
    return round_up(ceil_div(p_.plan.keys, static_cast<int32_t>(splits)), kBlock);
  }

  /// Splits share no key. Each has a gradient of q of its own, and these are added in order.
  void run_splits() {
    const int64_t chains = p_.batch * p_.kv_heads;
    const int32_t length = split_length_;
    const int64_t splits = splits_;
    workers_ = call_.workers_for(chains * splits, cost());
    allocate(chains);
    const Strided terms = allocate_tensor(
        kRealDType, {splits * p_.batch, p_.heads, p_.plan.queries, round_up(p_.head_dim, kLanes)},
        call_);
    for_each_stretch(&Backward::clear, 0, chains, 0);
    call_.for_each(workers_, chains * splits, [&](int worker, int64_t task) {
      const auto index = static_cast<int32_t>(task % splits);
      KvSplit split = {overlap({index * length, (index + 1) * length}, {0, p_.plan.keys}), terms};
      split.q.data = terms.at<Real>(index * p_.batch, 0);
      for (int64_t run = 0; run < runs_; ++run) {
        work(worker, chain_of(task / splits, 0), task / splits, run, {}, split);
      }
    });
    for_each_stretch(&Backward::write, 0, chains, 0);
    const int64_t rows = p_.batch * p_.heads * p_.plan.queries;
    const double additions = static_cast<double>(rows * splits) * (p_.head_dim + 16);
    for_each_in_batches(
        call_, call_.workers_for(rows, additions), rows, additions, [&](int, int64_t task) {
          const int64_t row = task % p_.plan.queries;
          const int64_t head = task / p_.plan.queries % p_.heads;
          const int64_t b = task / p_.plan.queries / p_.heads;
          Real* sum = terms.at<Real>(b, head, row);
          for (int64_t split = 1; split < splits; ++split) {
            mix_rows(sum, 1, sum, 1, terms.at<Real>(split * p_.batch + b, head, row), p_.head_dim);
          }
          const int64_t offset = g_.q.offset(b, head, row);
          const Rows to = {g_.q, &offset, 1, p_.head_dim};
          adds_ ? add_rows({sum, 0}, to) : store_rows({sum, 0}, to);
        });
  }

  /// It too depends on the shape alone. A part must have work enough to pay for its sums.
  int64_t part_count() const {
    constexpr int64_t kWantedTasks = 16;
    constexpr double kQueriesPerKey = 384;
    if (!p_.plan.selection || g_.bias || g_.relative_bias) return 1;
    const int64_t chains = p_.batch * p_.kv_heads;
    const double least = kQueriesPerKey * static_cast<double>(chains) * p_.plan.keys *
                         (p_.head_dim + p_.value_dim + 16);
    const int64_t most = lesser(runs_, ceil_div(kWantedTasks, chains));
    int64_t parts = 1;
    while (2 * parts <= most && static_cast<double>(2 * parts) * least <= forward_cost(p_))
      parts *= 2;
    return parts;
  }

  /// The parts of a chain take its runs in turns, and their sums are added in order.
  void run_parts() {
    const int64_t chains = p_.batch * p_.kv_heads;
    workers_ = call_.workers_for(chains * parts_, cost());
    allocate(chains * parts_);
    call_.for_each(workers_, chains * parts_, [&](int worker, int64_t slot) {
      const Chain chain = chain_of(slot % chains, 0);
      for (int i = 0; i < stretches_; ++i) clear(chain, slot, i);
      for (int64_t run = slot / chains; run < runs_; run += parts_) {
        work(worker, chain, slot, run, {}, whole_);
      }
    });
    for_each_stretch(&Backward::add_parts, 0, chains, 0);
  }

  void add_parts(Chain chain, int64_t slot, int index) const {
    const Span keys = stretch(index);
    for (const Accumulator& a : accumulators_) {
      for (int64_t part = 1; part < parts_ && a.width > 0; ++part) {
        const Tile total = sums(a, chain, slot);
        const Tile term = sums(a, chain, slot + part * p_.batch * p_.kv_heads);
        for (int key = keys.begin; key < keys.end; ++key)
          mix_rows(total[key], 1, total[key], 1, term[key], a.width);
      }
    }
    write(chain, slot, index);
  }

  /// Whether a run writes the gradients of k and v, and none adds to them.
  bool is_alone() const {
    return runs_ == 1 && !adds_ && !p_.plan.selection && tangent_ == nullptr;
  }

  /// Whether the runs work on the gradients of k and v as they are, with nothing to clear or copy.
  bool is_direct() const { return is_alone() || (adds_ && parts_ == 1); }

  double cost() const { return 2.5 * forward_cost(p_); }

  void run_teams() {
    const int64_t teams = p_.batch * p_.kv_heads / members_;
    // The ordered reduction orders additions by key, and a bias that is broadcast along keys has no
    // such order.
    const bool shares_runs = runs_ > 1 && !p_.plan.selection && !(g_.bias && g_.bias.column == 0);
    workers_ = call_.workers_for(shares_runs ? teams * runs_ : teams, cost());
    const int64_t shared = shares_runs ? teams % workers_ : 0;
    allocate(lesser<int64_t>(teams, workers_));
    if (g_.bias) clear_bias();

    for_each_in_batches(call_, workers_, teams - shared, cost(), [&](int worker, int64_t team) {
      for (int64_t member = 0; member < members_; ++member) {
        const Chain chain = chain_of(team, member);
        for (int i = 0; i < stretches_; ++i) clear(chain, worker, i);
        for (int64_t run = 0; run < runs_; ++run) work(worker, chain, worker, run, {}, whole_);
        for (int i = 0; i < stretches_; ++i) write(chain, worker, i);
      }
    });
    auto* progress =
        shared > 0 ? call_.allocate<OrderedReduction::Progress>(shared * runs_) : nullptr;
    for (int64_t member = 0; shared > 0 && member < members_; ++member) {
      share(teams - shared, shared, member, progress);
    }
    if (shards_ > 1) add_bias_copies();
  }

  /// The sums for k or v: the gradient itself if it is of Real, else one buffer for each slot.
  struct Accumulator {
    Strided gradient;
    int width;
    Real* buffers;
  };

  void allocate(int64_t slots) {
    if (tangent_ != nullptr) {
      tangents_ = make_workers<GradientTangent>(call_, workers_, *tangent_, g_, panels_);
    } else {
      gradient_ = make_workers<Gradient>(call_, workers_, p_, g_, rule_, panels_);
    }
    const auto accumulator = [&](const Strided& gradient, int width) {
      const bool in_place = is_direct() || (parts_ == 1 && gradient.dtype == kRealDType &&
                                            gradient.column == 1 && width % kLanes == 0);
      const int64_t size = slots * p_.plan.keys * round_up(width, kLanes);
      return Accumulator{gradient, width, in_place ? nullptr : call_.allocate<Real>(size)};
    };
    accumulators_[0] = accumulator(g_.k, p_.head_dim);
    accumulators_[1] = accumulator(g_.v, p_.value_dim);
    const auto zeros = [&](int64_t per_head) {
      const auto count = round_up<int64_t>(p_.batch * p_.heads * per_head, kLanes);
      Real* sums = count == 0 ? nullptr : call_.allocate<Real>(count);
      fill(sums, count, 0);
      return sums;
    };
    sums_of_bins_ = zeros(bins_);
    sums_of_sinks_ = zeros(g_.sinks ? splits_ * parts_ : 0);
  }

  Chain chain_of(int64_t shard, int64_t index) const {
    const int64_t team = shard / shards_;
    const int64_t member = shard % shards_ * members_ + index;
    const int64_t teams_in_batch = p_.kv_heads / team_heads_;
    return {team / teams_in_batch + member / team_heads_,
            static_cast<int32_t>(team % teams_in_batch + member % team_heads_)};
  }

  Tile sums(const Accumulator& a, Chain chain, int64_t slot) const {
    if (a.buffers == nullptr) return {a.gradient.at<Real>(chain.b, chain.kv_head), a.gradient.row};
    const int64_t stride = round_up(a.width, kLanes);
    return {a.buffers + slot * p_.plan.keys * stride, stride};
  }

  Span stretch(int index) const {
    return {index * kStretch, lesser((index + 1) * kStretch, p_.plan.keys)};
  }

  void clear(Chain chain, int64_t slot, int index) const {
    const Span keys = stretch(index);
    for (const Accumulator& a : accumulators_) {
      if (a.width == 0) continue;
      const Tile tile = sums(a, chain, slot);
      for (int key = keys.begin; key < keys.end; ++key) fill(tile[key], a.width, 0);
    }
  }

  void write(Chain chain, int64_t slot, int index) const {
    const Span keys = stretch(index);
    for (const Accumulator& a : accumulators_) {
      if (a.width == 0 || a.buffers == nullptr) continue;
      int64_t offsets[kStretch];
      for (int key = keys.begin; key < keys.end; ++key) {
        offsets[key - keys.begin] = a.gradient.offset(chain.b, chain.kv_head, key);
      }
      const Tile from = sums(a, chain, slot).from(keys.begin);
      const Rows to = {a.gradient, offsets, keys.end - keys.begin, a.width};
      adds_ ? add_rows(from, to) : store_rows(from, to);
    }
  }

  /// All workers together clear or write one chain of each of `count` teams.
  void for_each_stretch(void (Backward::*step)(Chain, int64_t, int) const, int64_t first_team,
                        int64_t count, int64_t member) const {
    call_.for_each(workers_, count * stretches_, [&](int, int64_t task) {
      const int64_t slot = task % count;
      (this->*step)(chain_of(first_team + slot, member), slot, static_cast<int>(task / count));
    });
  }

  // Runs go from the last queries to the first. Under a causal rule that is longest first, and
  // under a window each run starts behind the one before it, and need not wait.
  void work(int worker, Chain chain, int64_t slot, int64_t run, const OrderedReduction& reduction,
            const KvSplit& split) const {
    const int64_t first_head = chain.b * p_.heads + int64_t{chain.kv_head} * head_groups_.group;
    const auto by_key = [&](const Accumulator& a) {
      if (is_direct() || a.width == 0 || p_.plan.keys == 0) return a.gradient;
      const Tile tile = sums(a, chain, slot);
      return Strided{tile.data, kRealDType, 0, 0, tile.stride, 1};
    };
    const int64_t split_start =
        (split.slots.begin / split_length_ + run % parts_) * p_.batch * p_.heads;
    const KeySums to = {by_key(accumulators_[0]),
                        by_key(accumulators_[1]),
                        is_alone(),
                        g_.relative_bias ? sums_of_bins_ + first_head * bins_ : nullptr,
                        g_.sinks ? sums_of_sinks_ + split_start + first_head : nullptr,
                        bias_of(chain)};
    const HeadGroup head_group =
        head_groups_[first_head / head_groups_.fold + run / head_group_runs_];
    const int64_t index = head_group_runs_ - 1 - run % head_group_runs_;
    if (tangent_ != nullptr) {
      return tangents_[worker].run(head_group, index * panels_ * kPanel, to, reduction, split);
    }
    if (p_.plan.selection) return work_on_chunk(gradient_[worker], head_group, index, to);
    gradient_[worker].run(head_group, index * panels_ * kPanel, to, reduction, split);
  }

  /// Where a query has several slots, its lead starts the gradient of q and the others add to it.
  void work_on_chunk(Gradient& gradient, const HeadGroup& head_group, int64_t chunk,
                     const KeySums& to) const {
    const Span leads = lead_slots(p_.plan, chunk);
    for_each_job(p_.plan, head_group, leads, panels_, [&](const HeadGroup& job, int64_t member) {
      gradient.run(job, member, to, {}, whole_);
    });
    if (p_.plan.selection.choices == 0) return;
    for_each_block_job(p_.plan, head_group, chunk, panels_,
                       [&](const HeadGroup& job, int64_t member) {
                         gradient.run(job, member, to, {}, {whole_.slots, whole_.q, true, false});
                       });
    if (whole_.q.data == g_.q.data) return;
    for (int32_t head = head_group.head; head < head_group.head + head_group.fold; ++head) {
      for (int32_t slot = leads.begin; slot < leads.end; ++slot) {
        const int32_t row = p_.plan.query_row(head_group.b, head_group.head, slot);
        const int64_t offset = g_.q.offset(head_group.b, head, row);
        store_rows({whole_.q.at<Real>(head_group.b, head, row), 0},
                   {g_.q, &offset, 1, p_.head_dim});
      }
    }
  }

  /// All workers together do one chain of each of `count` teams.
  void share(int64_t first_team, int64_t count, int64_t member,
             OrderedReduction::Progress* progress) const {
    for (int64_t i = 0; i < count * runs_; ++i) progress[i].passed = 0;
    for_each_stretch(&Backward::clear, first_team, count, member);
    call_.for_each(workers_, count * runs_, [&](int worker, int64_t task) {
      const int64_t run = task / count;
      const OrderedReduction reduction(run == 0 ? nullptr : progress + task - count,
                                       progress + task, run % head_group_runs_ != 0);
      work(worker, chain_of(first_team + task % count, member), task % count, run, reduction,
           whole_);
    });
    for_each_stretch(&Backward::write, first_team, count, member);
  }

  /// Each shard of a team adds to a copy of the bias's gradient, the first to the gradient itself.
  /// Their number depends on the shape alone.
  int64_t shard_count() const {
    constexpr int64_t kWantedTasks = 64;
    constexpr int64_t kFewestChains = 8;  // A copy costs a third of the time of a chain.
    constexpr int64_t kMostEntries = 1 << 24;
    const int64_t chains = team_batch_ * team_heads_;
    if (chains == 1) return 1;
    const Extents size = bias_extents();
    const int64_t tasks = p_.batch * p_.kv_heads / chains * runs_;
    int64_t shards = lesser(lesser(chains / kFewestChains, ceil_div(kWantedTasks, tasks)),
                            kMostEntries / size.row_count() / greater<int64_t>(size.columns, 1));
    while (shards > 1 && chains % shards != 0) --shards;
    return greater<int64_t>(shards, 1);
  }

  Extents bias_extents() const {
    return own_extents(g_.bias, {p_.batch, p_.heads, p_.plan.queries, p_.plan.keys});
  }

  Strided bias_of_shard(int64_t shard) const {
    if (shard == 0) return g_.bias;
    const Extents size = bias_extents();
    return row_major(bias_copies_ + (shard - 1) * size.row_count() * size.columns, kRealDType,
                     size);
  }

  Strided bias_of(Chain chain) const {
    if (shards_ == 1) return g_.bias;
    return bias_of_shard((chain.b % team_batch_ * team_heads_ + chain.kv_head % team_heads_) /
                         members_);
  }

  /// Calls `body(copy, offset, offset in the gradient, columns)` for each row, shard after shard.
  void for_each_bias_row(int64_t first_shard, const auto& body) const {
    constexpr int64_t kRows = 16;
    const Extents size = bias_extents();
    const int64_t strips = ceil_div(size.rows, kRows);
    call_.for_each(workers_, size.batch * size.heads * strips, [&](int, int64_t task) {
      const int64_t b = task / strips / size.heads;
      const int64_t head = task / strips % size.heads;
      const int64_t first = task % strips * kRows;
      for (int64_t shard = first_shard; shard < shards_; ++shard) {
        const Strided part = bias_of_shard(shard);
        for (int64_t row = first; row < lesser(first + kRows, size.rows); ++row) {
          body(part, part.offset(b, head, row), g_.bias.offset(b, head, row),
               static_cast<int>(size.columns));
        }
      }
    });
  }

  void clear_bias() {
    const Extents size = bias_extents();
    if (shards_ > 1)
      bias_copies_ = call_.allocate<Real>((shards_ - 1) * size.row_count() * size.columns);
    for_each_bias_row(0, [](const Strided& part, int64_t start, int64_t, int columns) {
      Real* row = static_cast<Real*>(part.data) + start;
      if (part.column == 1)
        return static_cast<void>(__builtin_memset(row, 0, columns * sizeof(Real)));
      for (int c = 0; c < columns; ++c) row[c * part.column] = 0;
    });
  }

  void add_bias_copies() const {
    for_each_bias_row(1, [this](const Strided& part, int64_t start, int64_t to, int columns) {
      add_rows({static_cast<Real*>(part.data) + start, 0}, {g_.bias, &to, 1, columns});
    });
  }

  void add_up(const Real* sums, int64_t parts, int64_t per_head, const Strided& to) const {
    for (int64_t i = 0; i < p_.heads * per_head; ++i) {
      double total = 0;
      for (int64_t part = 0; part < parts; ++part) total += sums[part * p_.heads * per_head + i];
      *to.at<Real>(0, i / per_head, 0, i % per_head) = static_cast<Real>(total);
    }
  }

  const Problem& p_;
  const Gradients& g_;
  const Rule* rule_;
  bool adds_;
  Call& call_;
  const TangentProblem* tangent_;  // If given, the runs find the tangent of the gradients.
  HeadGroups head_groups_;
  int64_t head_group_runs_;
  int64_t runs_;   // In a chain.
  int panels_;     // In a run.
  int64_t parts_;  // Of a chain.
  int64_t team_batch_;
  int64_t team_heads_;
  int stretches_;
  int64_t bins_;
  int64_t shards_ = shard_count();                         // Of a team.
  int64_t members_ = team_batch_ * team_heads_ / shards_;  // The chains of a shard.
  Real* bias_copies_ = nullptr;
  int32_t split_length_ = greater(split_length(), 1);
  int64_t splits_ = greater(ceil_div(p_.plan.keys, split_length_), 1);
  KvSplit whole_ = {{0, p_.plan.keys}, g_.q, adds_};
  int workers_ = 1;
  Gradient* gradient_ = nullptr;
  GradientTangent* tangents_ = nullptr;
  Accumulator accumulators_[2] = {};
  Real* sums_of_bins_ = nullptr;   // [batch][head][bin]
  Real* sums_of_sinks_ = nullptr;  // [split or part][batch][head]
};

}  // namespace

void attention_backward(const Problem& problem, const Gradients& gradients, Call& call) {
  Backward(problem, gradients, nullptr, false, call).run();
}

void add_attention_gradients(const Problem& problem, const Gradients& gradients, Call& call) {
  Backward(problem, gradients, nullptr, true, call).run();
}

void attention_backward_tangent(const TangentProblem& problem, const Gradients& gradients,
                                Call& call) {
  Backward(problem, gradients, nullptr, false, call, &problem).run();
}

void attention_backward_under(const Rule& rule, const Problem& problem, const Gradients& gradients,
                              Call& call) {
  Backward(problem, gradients, &rule, false, call).run();
}

}  // namespace attention_grid::cpu::AG_TARGET
