// Divides the forward pass into tasks.
#include "backend/cpu/attention/decode.h"
#include "backend/cpu/attention/entry.h"
#include "backend/cpu/attention/quantized.h"
#include "backend/cpu/attention/walker.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// With few queries, the keys are cut into splits whose results are merged. The number of splits
/// depends on the shape alone, so the result does not depend on the number of threads.
int split_count(const Problem& problem, const HeadGroups& head_groups) {
  constexpr int64_t kWantedTasks = 64;
  constexpr int64_t kShortestSplit = 768;
  if (head_groups.members > 128) return 1;
  return static_cast<int>(clamped<int64_t>(problem.plan.keys / kShortestSplit, 1,
                                           ceil_div(kWantedTasks, head_groups.count)));
}

/// Where the heads of a token lie side by side, one head alone uses little of each page of memory.
/// So several are decoded abreast, as long as that leaves each worker a few tasks.
int heads_abreast(const Problem& problem, int64_t tasks, int workers) {
  const Strided& k = problem.kv.k;
  if (k.head == 0 || k.head >= k.row || problem.plan.keys <= kBlock ||
      !problem.plan.shared_by_heads()) {
    return 1;
  }
  int heads =
      static_cast<int>(clamped<int64_t>(workers == 1 ? tasks : tasks / (2 * workers), 1, 8));
  while (problem.kv_heads % heads != 0) --heads;
  return heads;
}

struct Schedule {
  HeadGroups head_groups;
  int splits;
  int panels;    ///< In a task.
  int64_t runs;  ///< Tasks for each head group and split.

  /// With several splits: the softmax and the summed values of each task's panels.
  Softmax* partial_softmax;
  Tile partial_values;

  const Rule* rule;
};

template <class Kernel>
class Worker {
 public:
  Worker(Arena& arena, const Problem& problem, const Schedule& schedule)
      : problem_(problem),
        schedule_(schedule),
        walker_(arena, problem, schedule.rule, schedule.panels) {}

  /// Does the task's panels from `first` on, `most` at most.
  void run(int64_t task, int first, int most) {
    const Schedule& s = schedule_;
    const HeadGroup head_group = s.head_groups[task / s.splits / s.runs];
    // Late queries see the most keys under a causal rule, so they go first.
    const int64_t member = ((s.runs - 1 - task / s.splits % s.runs) * s.panels + first) * kPanel;
    if (s.splits == 1) return walker_.run(head_group, member, most);

    [[maybe_unused]] const FlushToZero flush;
    const int count = walker_.assign(head_group, member, most);
    walker_.walk(task % s.splits, s.splits);
    for (int i = 0; i < count; ++i) keep(task, i);
  }

  /// Takes one split of `heads` neighbouring head groups of one panel through the blocks together.
  static void run_abreast(Worker* team, int heads, int64_t index) {
    [[maybe_unused]] const FlushToZero flush;
    const Schedule& s = team->schedule_;
    const int64_t first = index / s.splits * heads;
    Span share;
    for (int i = 0; i < heads; ++i) {
      team[i].walker_.kernel().go_abreast(heads);
      team[i].walker_.assign(s.head_groups[first + i], 0, 1);
      share = team[i].walker_.enter(index % s.splits, s.splits);
    }
    for (int block = share.begin; block < share.end; ++block) {
      for (int i = 0; i < heads; ++i) team[i].walker_.visit(block);
    }
    for (int i = 0; i < heads; ++i) team[i].keep((first + i) * s.splits + index % s.splits, 0);
  }

  /// Adds up the splits of a head group, in order.
  void merge(int64_t head_group) {
    [[maybe_unused]] const FlushToZero flush;
    const Schedule& s = schedule_;
    const int count = walker_.assign(s.head_groups[head_group], 0, s.panels);
    const int64_t first = head_group * s.splits;
    for (int i = 0; i < count; ++i) {
      Softmax& total = s.partial_softmax[first * s.panels + i];
      const Tile sums = partial_values(first, i);
      for (int64_t task = first + 1; task < first + s.splits; ++task) {
        Softmax& part = s.partial_softmax[task * s.panels + i];
        total.join(part, walker_.unit());
        for (int lane = 0; lane < walker_.queries(i); ++lane) {
          mix_rows(sums[lane], total.keep[lane], sums[lane], part.keep[lane],
                   partial_values(task, i)[lane], problem_.value_dim);
        }
      }
      walker_.finish(i, total, sums);
    }
  }

 private:
  /// Writes what a panel has summed: its outputs, or its part of them.
  void keep(int64_t task, int panel) {
    const Tile values = walker_.values(panel);
    if (schedule_.splits == 1) return walker_.finish(panel, walker_.softmax(panel), values);
    schedule_.partial_softmax[task * schedule_.panels + panel] = walker_.softmax(panel);
    copy_rows(values, partial_values(task, panel), walker_.queries(panel), problem_.value_dim);
  }

  Tile partial_values(int64_t task, int panel) const {
    return schedule_.partial_values.from(task * schedule_.head_groups.members +
                                         int64_t{panel} * kPanel);
  }

  const Problem& problem_;
  const Schedule& schedule_;
  Walker<Kernel> walker_;
};

template <class Kernel>
void run(const Problem& problem, Call& call, const HeadGroups& head_groups, double cost,
         const Rule* rule = nullptr) {
  Schedule s = {head_groups, split_count(problem, head_groups), 0, 0, nullptr, {}, rule};
  const auto panels = ceil_div<int64_t>(head_groups.members, kPanel);
  const int workers =
      call.workers_for(head_groups.count * (s.splits > 1 ? s.splits : panels), cost);
  // A query's result does not depend on the size of its task, which may thus suit the threads.
  s.runs = ceil_div<int64_t>(panels, kRunPanels);
  if (s.splits == 1 && workers > 1) {
    s.runs = greater(s.runs, ceil_div(int64_t{2} * workers, head_groups.count));
  }
  s.panels = static_cast<int>(ceil_div(panels, s.runs));
  s.runs = ceil_div<int64_t>(panels, s.panels);

  const int64_t tasks = head_groups.count * s.runs * s.splits;
  if (s.splits > 1) {
    const int64_t stride = tile_stride(problem.value_dim);
    s.partial_softmax = call.allocate<Softmax>(tasks * s.panels);
    s.partial_values = {call.allocate<Real>(tasks * head_groups.members * stride), stride};
  }
  constexpr bool kDecodes = std::is_same_v<Kernel, Decode>;
  const int abreast = kDecodes ? heads_abreast(problem, tasks, workers) : 1;
  auto* team = make_workers<Worker<Kernel>>(call, int64_t{workers} * abreast, problem, s);
  // The last tasks are cut into slices, so that the workers finish together.
  const int64_t whole = s.splits == 1 && workers > 1 ? greater<int64_t>(tasks - workers, 0) : tasks;
  const int slice = greater(ceil_div(s.panels, 6), lesser(64 / kPanel, s.panels));
  const int slices = ceil_div(s.panels, slice);
  const int64_t draws = abreast > 1 ? tasks / abreast : whole + (tasks - whole) * slices;
  for_each_in_batches(call, workers, draws, cost, [=](int worker, int64_t index) {
    if constexpr (kDecodes) {
      auto* own = team + int64_t{worker} * abreast;
      if (abreast > 1) return Worker<Kernel>::run_abreast(own, abreast, index);
    }
    if (index < whole) return team[worker].run(index, 0, s.panels);
    const int first = (slices - 1 - static_cast<int>((index - whole) % slices)) * slice;
    team[worker].run(whole + (index - whole) / slices, first, lesser(slice, s.panels - first));
  });
  if (s.splits > 1) {
    const double sums = static_cast<double>(tasks * head_groups.members) * problem.value_dim;
    call.for_each(lesser(workers, call.workers_for(head_groups.count, sums)), head_groups.count,
                  [team](int worker, int64_t head_group) { team[worker].merge(head_group); });
  }
}

}  // namespace

void attention(const Problem& problem, Call& call) {
  // A single query's list is an ordinary key map, which can be cut into splits.
  if (problem.plan.selection && problem.plan.queries > 1) return selected_attention(problem, call);
  const HeadGroups head_groups(problem);
  // The backward pass recomputes the logits as Tiled does. Decode rounds them differently, which
  // against a huge saved maximum would give wrong probabilities.
  if (head_groups.members <= kDecodeMembers && !problem.stats) {
    // Reading a key takes about as long as multiplying it with this many queries.
    constexpr double kQueriesPerRead = 8;
    const double slowdown =
        greater(1.0, kQueriesPerRead / static_cast<double>(head_groups.members));
    run<Decode>(problem, call, head_groups, forward_cost(problem) * slowdown);
#ifdef AG_INTEGERS
  } else if (Quantized::suits(problem)) {
    run<Quantized>(problem, call, head_groups, forward_cost(problem));
#endif
  } else {
    run<Tiled>(problem, call, head_groups, forward_cost(problem));
  }
}

void attention_under(const Rule& rule, const Problem& problem, Call& call) {
  run<Tiled>(problem, call, HeadGroups(problem), forward_cost(problem), &rule);
}

}  // namespace attention_grid::cpu::AG_TARGET
