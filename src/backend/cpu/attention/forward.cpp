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

/// Where the heads of a token or of a short page lie side by side, one head alone reads short runs
/// of memory. So several are decoded abreast, as long as that leaves each worker a few tasks.
int heads_abreast(const Problem& problem, int64_t tasks, int workers) {
  const Strided& k = problem.kv.k;
  const bool short_pages = problem.kv.is_paged() && problem.kv.pages.page_size < kBlock;
  if (k.head == 0 || k.head >= (short_pages ? k.batch : k.row) || problem.plan.keys <= kBlock ||
      !problem.plan.shared_by_heads()) {
    return 1;
  }
  int heads =
      static_cast<int>(clamped<int64_t>(workers == 1 ? tasks : tasks / (2 * workers), 1, 8));
  while (problem.kv_heads % heads != 0) --heads;
  return heads;
}

/// A task is a run of the panels of a head group, and one split of the keys.
struct Schedule {
  HeadGroups head_groups;
  int splits;
  int panels;    ///< In a run.
  int64_t runs;  ///< In a head group.

  /// With several splits: the softmax and the summed values of each panel in each split.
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
    const int64_t index = task / s.splits / s.runs;
    // Late queries see the most keys under a causal rule, so they go first.
    const int64_t panel = (s.runs - 1 - task / s.splits % s.runs) * s.panels + first;
    if (s.splits == 1) return walker_.run(s.head_groups[index], panel * kPanel, most);

    [[maybe_unused]] const FlushToZero flush;
    const int count = walker_.assign(s.head_groups[index], panel * kPanel, most);
    walker_.walk(task % s.splits, s.splits);
    for (int i = 0; i < count; ++i) keep(i, partial(index, task % s.splits, panel + i));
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
    for (int i = 0; i < heads; ++i) {
      if (s.splits > 1) {
        team[i].keep(0, team->partial(first + i, index % s.splits, 0));
      } else {
        team[i].walker_.finish(0, team[i].walker_.softmax(0), team[i].walker_.values(0));
      }
    }
  }

  /// Adds up the splits of a panel, in order.
  void merge(int64_t head_group, int64_t panel) {
    [[maybe_unused]] const FlushToZero flush;
    walker_.assign(schedule_.head_groups[head_group], panel * kPanel, 1);
    const Partial total = partial(head_group, 0, panel);
    for (int split = 1; split < schedule_.splits; ++split) {
      const Partial part = partial(head_group, split, panel);
      total.softmax->join(*part.softmax, walker_.unit());
      for (int lane = 0; lane < walker_.queries(0); ++lane) {
        mix_rows(total.values[lane], total.softmax->keep[lane], total.values[lane],
                 part.softmax->keep[lane], part.values[lane], problem_.value_dim);
      }
    }
    walker_.finish(0, *total.softmax, total.values);
  }

 private:
  /// What a panel has summed in one split.
  struct Partial {
    Softmax* softmax;
    Tile values;
  };

  Partial partial(int64_t head_group, int64_t split, int64_t panel) const {
    const Schedule& s = schedule_;
    const int64_t index = head_group * s.splits + split;
    return {s.partial_softmax + index * s.runs * s.panels + panel,
            s.partial_values.from(index * s.head_groups.members + panel * kPanel)};
  }

  void keep(int panel, const Partial& to) {
    *to.softmax = walker_.softmax(panel);
    copy_rows(walker_.values(panel), to.values, walker_.queries(panel), problem_.value_dim);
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
  const int workers = call.workers_for(head_groups.count * s.splits * panels, cost);
  // A query's result does not depend on the size of its task, which may thus suit the threads.
  s.runs = ceil_div<int64_t>(panels, kRunPanels);
  if (workers > 1) {
    s.runs = greater(s.runs, ceil_div(int64_t{2} * workers, head_groups.count * s.splits));
  }
  s.panels = static_cast<int>(ceil_div(panels, s.runs));
  s.runs = ceil_div<int64_t>(panels, s.panels);

  const int64_t tasks = head_groups.count * s.runs * s.splits;
  if (s.splits > 1) {
    const int64_t stride = tile_stride(problem.value_dim);
    s.partial_softmax = call.allocate<Softmax>(tasks * s.panels);
    s.partial_values = {call.allocate<Real>(tasks / s.runs * head_groups.members * stride), stride};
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
    const int64_t merges = head_groups.count * panels;
    const int64_t rows = head_groups.count * head_groups.members * s.splits;
    // A number that comes from another core takes as long as many multiply-adds.
    const double sums = 16 * static_cast<double>(rows) * problem.value_dim;
    call.for_each(
        lesser(workers, call.workers_for(merges, sums)), merges,
        [=](int worker, int64_t task) { team[worker].merge(task / panels, task % panels); });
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
