// The forward pass for a plan that has a Selection. A task is one chunk of a head group's queries.
#include "backend/cpu/attention/decode.h"
#include "backend/cpu/attention/entry.h"
#include "backend/cpu/attention/listed.h"
#include "backend/cpu/attention/selection.h"
#include "backend/cpu/attention/walker.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// Takes each query through its own list of keys.
template <class Kernel>
class ByQuery {
 public:
  ByQuery(Arena& arena, const Problem& problem)
      : plan_(problem.plan),
        panels_(job_panels(problem, kRunPanels * kPanel)),
        walker_(arena, problem, nullptr, panels_) {}

  void run(const HeadGroup& head_group, int64_t chunk) {
    for_each_job(plan_, head_group, lead_slots(plan_, chunk), panels_,
                 [&](const HeadGroup& job, int64_t member) { walker_.run(job, member, panels_); });
  }

 private:
  const Plan& plan_;
  int panels_;
  Walker<Kernel> walker_;
};

/// What members have summed over some of their keys.
struct Partials {
  Partials(Arena& arena, const Problem& problem, int64_t members)
      : row_max(arena.take<Real>(members)),
        sum(arena.take<Real>(members)),
        values(arena.rows(members, problem.value_dim)) {}

  Real* row_max;
  Real* sum;
  Tile values;
};

/// Takes each block of keys to the queries that have selected it, and merges their results.
class ByBlock {
 public:
  ByBlock(Arena& arena, const Problem& problem)
      : problem_(problem),
        totals_(arena, problem, int64_t{HeadGroups(problem).fold} * problem.plan.selection.chunk),
        walker_(arena, problem, nullptr, kPanels) {}

  void run(const HeadGroup& head_group, int64_t chunk) {
    [[maybe_unused]] const FlushToZero flush;
    const Span rows = chunk_rows(problem_.plan, chunk);
    start(head_group, rows);
    walk(head_group, chunk, {}, [&](int index, int64_t /*member*/) {
      merge(walker_.panel(index), walker_.softmax(index), walker_.values(index));
    });
    finish(head_group, chunk, rows);
  }

  /// Workers can share a chunk, with the same result. First each takes some of its blocks, and
  /// leaves in `parts` an entry for each member of their slots.
  void run_blocks(const HeadGroup& head_group, int64_t chunk, Share share, const Partials& parts) {
    [[maybe_unused]] const FlushToZero flush;
    const int64_t origin = int64_t{block_slots(problem_.plan, chunk).begin} * head_group.fold;
    walk(head_group, chunk, share, [&](int index, int64_t member) {
      const int count = walker_.queries(index);
      for (int lane = 0; lane < count; ++lane) {
        parts.row_max[member - origin + lane] = walker_.softmax(index).row_max[lane];
        parts.sum[member - origin + lane] = walker_.softmax(index).sum[lane];
      }
      copy_rows(walker_.values(index), parts.values.from(member - origin), count,
                problem_.value_dim);
    });
  }

  /// Then each merges the entries of some of its queries.
  void run_rows(const HeadGroup& head_group, int64_t chunk, Share share, const Partials& parts) {
    [[maybe_unused]] const FlushToZero flush;
    const Plan& plan = problem_.plan;
    const int64_t origin = int64_t{block_slots(plan, chunk).begin} * head_group.fold;
    const Span rows = share.of(chunk_rows(plan, chunk));
    start(head_group, rows);
    for_each_run_of(plan, head_group, chunk, rows, [&](Span slots) {
      for_each_job(plan, head_group, slots, 1, [&](const HeadGroup& job, int64_t member) {
        walker_.assign(job, member, 1);
        const Panel& panel = walker_.panel(0);
        merge(panel, softmax_of(panel, parts, [&](int lane) { return member - origin + lane; }),
              parts.values.from(member - origin));
      });
    });
    finish(head_group, chunk, rows);
  }

 private:
  static constexpr int kPanels = 256 / kPanel;

  void start(const HeadGroup& head_group, Span rows) {
    const int64_t members = int64_t{rows.end - rows.begin} * head_group.fold;
    first_row_ = rows.begin;
    fill(totals_.row_max, members, -kInfinity);
    fill(totals_.sum, members, 0);
    fill(totals_.values.data, members * totals_.values.stride, 0);
  }

  /// Calls `take(index, first_member)` for each panel that has met its block.
  void walk(const HeadGroup& head_group, int64_t chunk, Share share, const auto& take) {
    for_each_block(problem_.plan, head_group, chunk, share, [&](Span slots) {
      for_each_job(problem_.plan, head_group, slots, kPanels,
                   [&](const HeadGroup& job, int64_t member) {
                     const int count = walker_.assign(job, member, kPanels);
                     walker_.walk(0, 1);
                     for (int i = 0; i < count; ++i) take(i, member + int64_t{i} * kPanel);
                   });
    });
  }

  void finish(const HeadGroup& head_group, int64_t chunk, Span rows) {
    const Plan& plan = problem_.plan;
    if (rows.empty()) return;
    const int32_t shift = lead_slots(plan, chunk).begin - chunk_rows(plan, chunk).begin;
    for_each_job(plan, head_group, {rows.begin + shift, rows.end + shift}, 1,
                 [&](const HeadGroup& job, int64_t member) {
                   walker_.assign(job, member, 1);
                   const Panel& panel = walker_.panel(0);
                   walker_.finish(0, so_far(panel), totals_.values.from(member_of(panel, 0)));
                 });
  }

  int64_t member_of(const Panel& panel, int lane) const {
    return int64_t{panel.row[lane] - first_row_} * panel.head_group.fold + panel.head[lane] -
           panel.head_group.head;
  }

  static Softmax softmax_of(const Panel& panel, const Partials& partials, const auto& entry) {
    Softmax softmax;
    softmax.reset();
    for (int lane = 0; lane < panel.count; ++lane) {
      softmax.row_max[lane] = partials.row_max[entry(lane)];
      softmax.sum[lane] = partials.sum[entry(lane)];
    }
    return softmax;
  }

  Softmax so_far(const Panel& panel) const {
    return softmax_of(panel, totals_, [&](int lane) { return member_of(panel, lane); });
  }

  void merge(const Panel& panel, Softmax part, Tile values) {
    Softmax total = so_far(panel);
    total.join(part, walker_.unit());
    for (int lane = 0; lane < panel.count; ++lane) {
      const int64_t member = member_of(panel, lane);
      totals_.row_max[member] = total.row_max[lane];
      totals_.sum[member] = total.sum[lane];
      mix_rows(totals_.values[member], total.keep[lane], totals_.values[member], part.keep[lane],
               values[lane], problem_.value_dim);
    }
  }

  const Problem& problem_;
  Partials totals_;  // Of the rows from `first_row_` on.
  Walker<Tiled> walker_;
  int32_t first_row_ = 0;
};

template <class Kernel>
void by_query(const Problem& problem, Call& call) {
  const HeadGroups head_groups(problem);
  const int32_t chunks = chunk_count(problem.plan);
  const int workers = call.workers_for(head_groups.count * chunks, forward_cost(problem));
  auto* team = make_workers<ByQuery<Kernel>>(call, workers, problem);
  call.for_each(workers, head_groups.count * chunks, [&](int worker, int64_t task) {
    team[worker].run(head_groups[task / chunks], chunks - 1 - task % chunks);
  });
}

// Workers take whole chunks while that keeps most of them busy, and share the last few.
void by_block(const Problem& problem, Call& call) {
  const Plan& plan = problem.plan;
  const HeadGroups head_groups(problem);
  const int32_t chunks = chunk_count(plan);
  const int64_t tasks = head_groups.count * chunks;
  int workers = call.workers_for(tasks * ceil_div(plan.keys, plan.selection.block_size),
                                 forward_cost(problem));
  const int64_t shared = shared_tasks(call, tasks, workers, forward_cost(problem));
  if (shared == 0) workers = static_cast<int>(lesser<int64_t>(workers, tasks));
  const auto chunk_of = [=](int64_t task) { return chunks - 1 - task % chunks; };
  auto* team = make_workers<ByBlock>(call, workers, problem);
  call.for_each(workers, tasks - shared, [&](int worker, int64_t task) {
    team[worker].run(head_groups[task / chunks], chunk_of(task));
  });
  if (shared == 0) return;

  const int64_t wave = lesser(shared, chunks_in_wave(plan, workers));
  const auto* parts = make_workers<Partials>(
      call, wave, problem,
      int64_t{head_groups.fold} * plan.selection.chunk * plan.selection.choices);
  for (int64_t first = tasks - shared; first < tasks; first += wave) {
    const int64_t count = lesser(wave, tasks - first);
    const auto loop = [&](auto step, int64_t shares) {
      call.for_each(workers, count * shares, [&](int worker, int64_t index) {
        const int64_t task = first + index % count;
        (team[worker].*step)(head_groups[task / chunks], chunk_of(task), {index / count, shares},
                             parts[index % count]);
      });
    };
    loop(&ByBlock::run_blocks, ceil_div(kBlockTasksPerWorker * workers, count));
    loop(&ByBlock::run_rows, ceil_div<int64_t>(workers, count));
  }
}

}  // namespace

void selected_attention(const Problem& problem, Call& call) {
  if (problem.plan.selection.choices != 0) return by_block(problem, call);
  // Listed has a head in each lane, so Decode is faster for few. But as in attention(), the
  // backward pass needs the logits as Tiled rounds them.
  const bool listed = Listed::suits(problem);
  if (HeadGroups(problem).fold <= (listed ? kLanes / kPair : kDecodeMembers) / 2 && !problem.stats)
    return by_query<Decode>(problem, call);
  if (listed) return by_query<Listed>(problem, call);
  by_query<Tiled>(problem, call);
}

}  // namespace attention_grid::cpu::AG_TARGET
