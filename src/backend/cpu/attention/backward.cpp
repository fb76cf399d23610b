// Divides the backward pass among workers, so that every sum has one order whatever their number.
//
// A *chain* is all the runs of queries that add to one KV head of one sequence, and chains form
// Teams. Workers take whole teams while there is one for each, and share the runs of the last few
// through an OrderedReduction. If those runs are still too few, their strands become tasks of their
// own. Where few queries see many keys, chains are cut along the keys instead.
#include "backend/cpu/attention/block_backward.h"
#include "backend/cpu/attention/entry.h"
#include "backend/cpu/attention/gradient.h"
#include "backend/cpu/attention/list_backward.h"
#include "backend/cpu/attention/selection.h"
#include "backend/cpu/attention/teams.h"
#include "backend/cpu/tangent/entry.h"
#include "backend/cpu/tangent/gradient.h"
#include "core/scratch.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// Workers clear and write out shared sums in stretches of so many keys.
constexpr int32_t kStretch = 256;

/// Chains are cut along the keys until there are so many tasks.
constexpr int64_t kSplitTasks = 32;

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
        strands_(strand_count()),
        head_group_runs_(
            p_.plan.selection ? 1 : ceil_div<int64_t>(head_groups_.members, run_members())),
        runs_(head_group_runs_ * (head_groups_.group / head_groups_.fold)),
        panels_(p_.plan.selection
                    ? job_panels(p_, Gradient::kMembers)
                    : static_cast<int>(ceil_div(head_groups_.members, head_group_runs_ * kPanel))),
        teams_(p_, g_.bias, runs_, tangent == nullptr, cost(), call),
        stretches_(is_direct() ? 0 : ceil_div(p_.plan.keys, kStretch)),
        bins_(g_.relative_bias ? 2 * int64_t{p_.mods.radius} + 1 : 0) {}

  void run() {
    if (p_.plan.selection) {
      run_selected();
    } else if (splits_ > 1) {
      run_splits();
    } else {
      run_teams();
    }
    teams_.add_copies(workers_);
    add_up(sums_of_bins_, p_.batch, bins_, g_.relative_bias);
    add_up(sums_of_sinks_, sink_sums() * p_.batch, g_.sinks ? 1 : 0, g_.sinks);
  }

 private:
  /// Whether runs that meet different keys have no sum in common but the gradient of q. Heads of a
  /// group that order the keys differently would share those of k and v. Each chain must also be a
  /// team.
  bool keys_are_disjoint() const {
    const Strided& bias = g_.bias;
    const bool shares_bias = bias && (bias.column == 0 || (bias.batch == 0 && p_.batch > 1) ||
                                      (bias.head == 0 && p_.kv_heads > 1));
    return rule_ == nullptr && !p_.plan.selection && !g_.relative_bias && !shares_bias &&
           (p_.group() == 1 || p_.plan.key_rows.head == 0);
  }

  int64_t shortest_split() const {
    return greater<int64_t>(768, int64_t{8} * p_.group() * p_.plan.queries);
  }

  /// It depends on the shape alone, and costs under 1% of the work on few cores.
  int strand_count() const {
    constexpr int64_t kWantedTasks = 256;
    constexpr int kMostStrands = 8;
    const int64_t runs = ceil_div<int64_t>(head_groups_.members, Gradient::kMembers);
    const bool splits =
        p_.plan.keys >= 2 * shortest_split() && head_groups_.count * runs < kSplitTasks;
    if (!keys_are_disjoint() || g_.sinks || tangent_ != nullptr || runs == 1 || splits ||
        p_.plan.keys > kMaxLength / kMostStrands) {
      return 1;
    }
    const auto reach = lesser<int64_t>(p_.plan.keys, int64_t{p_.plan.left} + p_.plan.right + 1);
    return static_cast<int>(clamped<int64_t>(
        lesser(ceil_div(kWantedTasks, head_groups_.count * runs), ceil_div<int64_t>(reach, kBlock)),
        1, kMostStrands));
  }

  /// The most queries in a run, which depends on the shape alone. Where long runs are too few for
  /// many cores, they are shortened as far as costs under 3% of the work.
  int run_members() const {
    constexpr int64_t kWantedTasks = 64;
    const int64_t runs = ceil_div<int64_t>(head_groups_.members, Gradient::kMembers);
    if (runs <= 2 || head_groups_.count * runs * strands_ >= kWantedTasks)
      return Gradient::kMembers;
    return p_.head_dim <= 64 ? Gradient::kMembers / 2 : Gradient::kMembers / 4 * 3;
  }

  /// It depends on the shape alone.
  int32_t split_length() const {
    const int64_t chains = p_.batch * p_.kv_heads;
    if (!keys_are_disjoint() || strands_ > 1 || chains * runs_ >= kSplitTasks) return p_.plan.keys;
    const auto splits =
        clamped<int64_t>(p_.plan.keys / shortest_split(), 1, ceil_div(kSplitTasks, chains));
    return round_up(ceil_div(p_.plan.keys, static_cast<int32_t>(splits)), kBlock);
  }

  /// Splits share no key. Each has a gradient of q of its own, and these are added in order.
  void run_splits() {
    const int64_t chains = p_.batch * p_.kv_heads;
    const int32_t length = split_length_;
    const int64_t splits = splits_;
    workers_ = call_.workers_for(chains * splits, cost());
    teams_.clear(workers_);
    allocate(chains);
    const Strided terms = allocate_terms(splits);
    for_each_stretch(&Accumulator::clear, 0, chains, 0);
    call_.for_each(workers_, chains * splits, [&](int worker, int64_t task) {
      const auto index = static_cast<int32_t>(task % splits);
      KvSplit split = {overlap({index * length, (index + 1) * length}, {0, p_.plan.keys}), terms};
      split.q.data = terms.at<Real>(index * p_.batch, 0);
      for (int64_t run = 0; run < runs_; ++run) {
        work(worker, teams_.chain(task / splits, 0, task / splits), run, {}, split);
      }
    });
    for_each_stretch(&Accumulator::write, 0, chains, 0);
    add_terms(terms, splits, 0);
  }

  /// Room for `count` gradients of q, one batch after the other.
  Strided allocate_terms(int64_t count) const {
    return allocate_tensor(
        kRealDType, {count * p_.batch, p_.heads, p_.plan.queries, round_up(p_.head_dim, kLanes)},
        call_);
  }

  /// Adds them up in order, from a chain on.
  void add_terms(const Strided& terms, int64_t count, int64_t first_chain) const {
    const int64_t first = first_chain * p_.group() * p_.plan.queries;
    const int64_t rows = p_.batch * p_.heads * p_.plan.queries - first;
    // A number that comes from another core takes as long as many multiply-adds.
    const double additions = 16 * static_cast<double>(rows * count) * (p_.head_dim + 16);
    for_each_in_batches(
        call_, call_.workers_for(rows, additions), rows, additions, [&](int, int64_t index) {
          [[maybe_unused]] const FlushToZero flush;
          const int64_t task = first + index;
          const int64_t row = task % p_.plan.queries;
          const int64_t head = task / p_.plan.queries % p_.heads;
          const int64_t b = task / p_.plan.queries / p_.heads;
          Real* sum = terms.at<Real>(b, head, row);
          for (int64_t split = 1; split < count; ++split) {
            mix_rows(sum, 1, sum, 1, terms.at<Real>(split * p_.batch + b, head, row), p_.head_dim);
          }
          const int64_t offset = g_.q.offset(b, head, row);
          const Rows to = {g_.q, &offset, 1, p_.head_dim};
          adds_ ? add_rows({sum, 0}, to) : store_rows({sum, 0}, to);
        });
  }

  /// How many sums each head has for the gradient of its sink.
  int64_t sink_sums() const {
    return p_.plan.selection ? int64_t{p_.plan.queries} * (p_.plan.selection.choices + 1) : splits_;
  }

  /// Whether a run writes the gradients of k and v, and none adds to them.
  bool is_alone() const {
    return runs_ == 1 && !adds_ && !p_.plan.selection && tangent_ == nullptr;
  }

  /// Whether the runs work on the gradients of k and v as they are, with nothing to clear or copy.
  bool is_direct() const { return is_alone() || adds_; }

  double cost() const { return 2.5 * forward_cost(p_); }

  /// Each worker takes whole teams, and calls `body(worker, chain)` for their chains.
  void run_whole_teams(int64_t teams, const auto& body) {
    teams_.clear(workers_);
    for_each_in_batches(call_, workers_, teams, cost(), [&](int worker, int64_t team) {
      for (int64_t member = 0; member < teams_.members(); ++member) {
        const Chain chain = teams_.chain(team, member, worker);
        for (const Accumulator& a : accumulators_) a.clear_all(chain);
        body(worker, chain);
        for (const Accumulator& a : accumulators_) a.write_all(chain);
      }
    });
  }

  void run_teams() {
    const int64_t teams = teams_.count();
    // The ordered reduction orders additions by key, and a bias that is broadcast along keys has no
    // such order.
    const bool shares_runs = runs_ > 1 && !(g_.bias && g_.bias.column == 0);
    workers_ = call_.workers_for(shares_runs ? teams * runs_ * strands_ : teams, cost());
    const int64_t shared = shares_runs ? teams % workers_ : 0;
    allocate(lesser<int64_t>(teams, workers_));
    run_whole_teams(teams - shared, [&](int worker, Chain chain) {
      for (int64_t run = 0; run < runs_; ++run) work(worker, chain, run, {}, whole_);
    });
    if (shared == 0) return;

    const int strands = shared * runs_ <= int64_t{2} * (workers_ - 1) ? strands_ : 1;
    auto* progress = call_.allocate<OrderedReduction::Progress>(shared * strands * runs_);
    for (int64_t member = 0; member < teams_.members(); ++member) {
      share(teams - shared, shared, member, strands, progress);
    }
  }

  void run_selected() {
    const int64_t teams = teams_.count();
    const bool shares = !g_.bias && !g_.relative_bias;
    const int64_t jobs = shares ? runs_ * p_.plan.queries : 1;
    workers_ = call_.workers_for(teams * jobs, cost());
    const int64_t shared = jobs > 1 ? shared_tasks(call_, teams, workers_, cost()) : 0;
    if (shared == 0) workers_ = static_cast<int>(lesser<int64_t>(workers_, teams));
    allocate(lesser<int64_t>(teams, workers_));
    const auto run_with = [&](const auto& form) {
      const auto describe = [&](Chain chain) {
        return SelectedChain{first_head(chain) / head_groups_.fold, key_sums(chain)};
      };
      run_whole_teams(teams - shared,
                      [&](int worker, Chain chain) { form.run(worker, describe(chain)); });
      if (shared == 0) return;
      auto* chains = call_.allocate<SelectedChain>(shared);
      for (int64_t i = 0; i < shared; ++i)
        chains[i] = describe(teams_.chain(teams - shared + i, 0, i));
      for_each_stretch(&Accumulator::clear, teams - shared, shared, 0);
      form.share(chains, shared);
      for_each_stretch(&Accumulator::write, teams - shared, shared, 0);
    };
    if (p_.plan.selection.choices != 0)
      return run_with(BlockBackward(p_, g_, adds_, call_, gradient_, workers_));
    run_with(ListBackward(p_, g_, adds_, call_, gradient_, workers_, teams > shared ? workers_ : 0,
                          shared));
  }

  void allocate(int64_t slots) {
    if (tangent_ != nullptr) {
      tangents_ = make_workers<GradientTangent>(call_, workers_, *tangent_, g_, panels_);
    } else {
      gradient_ = make_workers<Gradient>(call_, workers_, p_, g_, rule_, panels_, strands_);
    }
    accumulators_[0] = {p_, g_.k, p_.head_dim, is_direct() ? 0 : slots, call_};
    accumulators_[1] = {p_, g_.v, p_.value_dim, is_direct() ? 0 : slots, call_};
    const auto zeros = [&](int64_t per_head) {
      const auto count = round_up<int64_t>(p_.batch * p_.heads * per_head, kLanes);
      Real* sums = count == 0 ? nullptr : call_.allocate<Real>(count);
      fill(sums, count, 0);
      return sums;
    };
    sums_of_bins_ = zeros(bins_);
    sums_of_sinks_ = zeros(g_.sinks ? sink_sums() : 0);
  }

  /// Clears or writes the sums of a stretch of keys.
  using Step = void (Accumulator::*)(Chain, Span) const;

  /// All workers together take a step for one chain of each of `count` teams.
  void for_each_stretch(Step step, int64_t first_team, int64_t count, int64_t member) const {
    call_.for_each(workers_, count * stretches_, [&](int, int64_t task) {
      const int64_t slot = task % count;
      const auto first = static_cast<int32_t>(task / count) * kStretch;
      for (const Accumulator& a : accumulators_)
        (a.*step)(teams_.chain(first_team + slot, member, slot),
                  {first, lesser(first + kStretch, p_.plan.keys)});
    });
  }

  int64_t first_head(Chain chain) const {
    return chain.b * p_.heads + int64_t{chain.kv_head} * head_groups_.group;
  }

  KeySums key_sums(Chain chain) const {
    return {accumulators_[0].sums(chain),
            accumulators_[1].sums(chain),
            is_alone(),
            g_.relative_bias ? sums_of_bins_ + first_head(chain) * bins_ : nullptr,
            g_.sinks ? sums_of_sinks_ + first_head(chain) : nullptr,
            teams_.sums(chain)};
  }

  // Runs go from the last queries to the first. Under a causal rule that is longest first, and
  // under a window each run starts behind the one before it, and need not wait.
  void work(int worker, Chain chain, int64_t run, const OrderedReduction& reduction,
            const KvSplit& split) const {
    KeySums to = key_sums(chain);
    if (g_.sinks) to.sinks += split.slots.begin / split_length_ * p_.batch * p_.heads;
    const HeadGroup head_group =
        head_groups_[first_head(chain) / head_groups_.fold + run / head_group_runs_];
    const int64_t first = (head_group_runs_ - 1 - run % head_group_runs_) * panels_ * kPanel;
    if (tangent_ != nullptr) return tangents_[worker].run(head_group, first, to, reduction, split);
    gradient_[worker].run(head_group, first, to, reduction, split);
  }

  /// All workers together do one chain of each of `count` teams. A task is a run or, if `strands`
  /// is above 1, one of its strands.
  void share(int64_t first_team, int64_t count, int64_t member, int strands,
             OrderedReduction::Progress* progress) const {
    const int64_t abreast = count * strands;
    const Strided terms = strands > 1 ? allocate_terms(strands) : Strided{};
    for (int64_t i = 0; i < abreast * runs_; ++i) progress[i].passed = 0;
    for_each_stretch(&Accumulator::clear, first_team, count, member);
    call_.for_each(workers_, abreast * runs_, [&](int worker, int64_t task) {
      const int64_t run = task / abreast;
      const OrderedReduction reduction(run == 0 ? nullptr : progress + task - abreast,
                                       progress + task, run % head_group_runs_ != 0);
      KvSplit split = whole_;
      if (strands > 1) {
        split = {whole_.slots, terms};
        split.strand = static_cast<int>(task % abreast / count);
        split.q.data = terms.at<Real>(split.strand * p_.batch, 0);
      }
      work(worker, teams_.chain(first_team + task % count, member, task % count), run, reduction,
           split);
    });
    for_each_stretch(&Accumulator::write, first_team, count, member);
    if (strands > 1) add_terms(terms, strands, first_team);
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
  int strands_;  // See Gradient.
  int64_t head_group_runs_;
  int64_t runs_;  // In a chain.
  int panels_;    // In a run.
  Teams teams_;
  int stretches_;
  int64_t bins_;
  int32_t split_length_ = greater(split_length(), 1);
  int64_t splits_ = greater(ceil_div(p_.plan.keys, split_length_), 1);
  KvSplit whole_ = {{0, p_.plan.keys}, g_.q, adds_};
  int workers_ = 1;
  Gradient* gradient_ = nullptr;
  GradientTangent* tangents_ = nullptr;
  Accumulator accumulators_[2] = {};
  Real* sums_of_bins_ = nullptr;   // [batch][head][bin]
  Real* sums_of_sinks_ = nullptr;  // [split or query slot][batch][head]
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
