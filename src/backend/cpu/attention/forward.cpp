// Divides the forward pass into tasks.
#include "backend/cpu/attention/decode.h"
#include "backend/cpu/attention/entry.h"
#include "backend/cpu/attention/walker.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// With few queries, the keys are split into pieces whose results are merged. The number of pieces
/// depends on the shape alone, so the result does not depend on the number of threads.
int piece_count(const Problem& problem, const Stacks& stacks) {
  constexpr int64_t kWantedTasks = 64;
  constexpr int64_t kShortestPiece = 2048;
  if (stacks.members > 128) return 1;
  return static_cast<int>(clamped<int64_t>(problem.plan.keys / kShortestPiece, 1,
                                           ceil_div(kWantedTasks, stacks.count)));
}

struct Schedule {
  Stacks stacks;
  int pieces;
  int panels;    ///< In a task.
  int64_t runs;  ///< Tasks for each stack and piece.

  /// With several pieces: the softmax and the summed values of each task's panels.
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
    const Stack stack = s.stacks[task / s.pieces / s.runs];
    // Late queries see the most keys under a causal rule, so they go first.
    const int64_t member = ((s.runs - 1 - task / s.pieces % s.runs) * s.panels + first) * kPanel;
    if (s.pieces == 1) return walker_.run(stack, member, most);

    [[maybe_unused]] const FlushToZero flush;
    const int count = walker_.assign(stack, member, most);
    walker_.walk(task % s.pieces, s.pieces);
    for (int i = 0; i < count; ++i) {
      s.partial_softmax[task * s.panels + i] = walker_.softmax(i);
      copy_rows(walker_.values(i), partial_values(task, i), walker_.queries(i),
                problem_.value_width);
    }
  }

  /// Adds up the pieces of a stack, in order.
  void merge(int64_t stack) {
    [[maybe_unused]] const FlushToZero flush;
    const Schedule& s = schedule_;
    const int count = walker_.assign(s.stacks[stack], 0, s.panels);
    const int64_t first = stack * s.pieces;
    for (int i = 0; i < count; ++i) {
      Softmax& total = s.partial_softmax[first * s.panels + i];
      const Tile sums = partial_values(first, i);
      for (int64_t task = first + 1; task < first + s.pieces; ++task) {
        Softmax& part = s.partial_softmax[task * s.panels + i];
        total.join(part, walker_.unit());
        for (int lane = 0; lane < walker_.queries(i); ++lane) {
          mix_rows(sums[lane], total.keep[lane], sums[lane], part.keep[lane],
                   partial_values(task, i)[lane], problem_.value_width);
        }
      }
      walker_.finish(i, total, sums);
    }
  }

 private:
  Tile partial_values(int64_t task, int panel) const {
    return schedule_.partial_values.from(task * schedule_.stacks.members + int64_t{panel} * kPanel);
  }

  const Problem& problem_;
  const Schedule& schedule_;
  Walker<Kernel> walker_;
};

template <class Kernel>
void run(const Problem& problem, Call& call, const Stacks& stacks, double cost,
         const Rule* rule = nullptr) {
  Schedule s = {stacks, piece_count(problem, stacks), 0, 0, nullptr, {}, rule};
  const auto panels = ceil_div<int64_t>(stacks.members, kPanel);
  const int workers = call.workers_for(stacks.count * (s.pieces > 1 ? s.pieces : panels), cost);
  // A query's result does not depend on the size of its task, which may thus suit the threads.
  s.runs = ceil_div<int64_t>(panels, kRunPanels);
  if (s.pieces == 1 && workers > 1) {
    s.runs = greater(s.runs, ceil_div(int64_t{2} * workers, stacks.count));
  }
  s.panels = static_cast<int>(ceil_div(panels, s.runs));
  s.runs = ceil_div<int64_t>(panels, s.panels);

  const int64_t tasks = stacks.count * s.runs * s.pieces;
  if (s.pieces > 1) {
    const int64_t stride = tile_stride(problem.value_width);
    s.partial_softmax = call.allocate<Softmax>(tasks * s.panels);
    s.partial_values = {call.allocate<Real>(tasks * stacks.members * stride), stride};
  }
  auto* team = make_workers<Worker<Kernel>>(call, workers, problem, s);
  // The last tasks are cut into slices, so that the workers finish together.
  const int64_t whole = s.pieces == 1 && workers > 1 ? greater<int64_t>(tasks - workers, 0) : tasks;
  const int slice = greater(ceil_div(s.panels, 6), lesser(64 / kPanel, s.panels));
  const int slices = ceil_div(s.panels, slice);
  for_each_in_batches(
      call, workers, whole + (tasks - whole) * slices, cost, [=](int worker, int64_t index) {
        if (index < whole) return team[worker].run(index, 0, s.panels);
        const int first = (slices - 1 - static_cast<int>((index - whole) % slices)) * slice;
        team[worker].run(whole + (index - whole) / slices, first, lesser(slice, s.panels - first));
      });
  if (s.pieces > 1) {
    const double sums = static_cast<double>(tasks * stacks.members) * problem.value_width;
    call.for_each(lesser(workers, call.workers_for(stacks.count, sums)), stacks.count,
                  [team](int worker, int64_t stack) { team[worker].merge(stack); });
  }
}

}  // namespace

void attention(const Problem& problem, Call& call) {
  const Stacks stacks(problem);
  // The backward pass recomputes the logits as Tiled does. Decode rounds them differently, which
  // against a huge saved maximum would give wrong probabilities.
  if (stacks.members <= kDecodeMembers && !problem.stats) {
    // Reading a key takes about as long as multiplying it with this many queries.
    constexpr double kQueriesPerRead = 8;
    const double slowdown = greater(1.0, kQueriesPerRead / static_cast<double>(stacks.members));
    run<Decode>(problem, call, stacks, forward_cost(problem) * slowdown);
  } else {
    run<Tiled>(problem, call, stacks, forward_cost(problem));
  }
}

void attention_under(const Rule& rule, const Problem& problem, Call& call) {
  run<Tiled>(problem, call, Stacks(problem), forward_cost(problem), &rule);
}

}  // namespace attention_grid::cpu::AG_TARGET
