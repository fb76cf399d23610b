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

/// Takes each block of keys to the queries that have selected it, and merges their results.
class ByBlock {
 public:
  ByBlock(Arena& arena, const Problem& problem)
      : problem_(problem),
        members_(int64_t{HeadGroups(problem).fold} * problem.plan.selection.chunk),
        row_max_(arena.take<Real>(members_)),
        sum_(arena.take<Real>(members_)),
        values_(arena.rows(members_, problem.value_dim)),
        walker_(arena, problem, nullptr, kPanels) {}

  void run(const HeadGroup& head_group, int64_t chunk) {
    [[maybe_unused]] const FlushToZero flush;
    const Plan& plan = problem_.plan;
    first_row_ = static_cast<int32_t>(chunk) * plan.selection.chunk;
    fill(row_max_, members_, -kInfinity);
    fill(sum_, members_, 0);
    fill(values_.data, members_ * values_.stride, 0);
    for_each_block_job(plan, head_group, chunk, kPanels, [&](const HeadGroup& job, int64_t member) {
      const int count = walker_.assign(job, member, kPanels);
      walker_.walk(0, 1);
      for (int i = 0; i < count; ++i) merge(i);
    });
    for_each_job(
        plan, head_group, lead_slots(plan, chunk), 1, [&](const HeadGroup& job, int64_t member) {
          walker_.assign(job, member, 1);
          walker_.finish(0, so_far(walker_.panel(0)), values_.from(member_of(walker_.panel(0), 0)));
        });
  }

 private:
  static constexpr int kPanels = 256 / kPanel;

  int64_t member_of(const Panel& panel, int lane) const {
    return int64_t{panel.row[lane] - first_row_} * panel.head_group.fold + panel.head[lane] -
           panel.head_group.head;
  }

  Softmax so_far(const Panel& panel) const {
    Softmax softmax;
    softmax.reset();
    for (int lane = 0; lane < panel.count; ++lane) {
      softmax.row_max[lane] = row_max_[member_of(panel, lane)];
      softmax.sum[lane] = sum_[member_of(panel, lane)];
    }
    return softmax;
  }

  void merge(int index) {
    const Panel& panel = walker_.panel(index);
    Softmax total = so_far(panel);
    Softmax part = walker_.softmax(index);
    total.join(part, walker_.unit());
    const Tile values = walker_.values(index);
    for (int lane = 0; lane < panel.count; ++lane) {
      const int64_t member = member_of(panel, lane);
      row_max_[member] = total.row_max[lane];
      sum_[member] = total.sum[lane];
      mix_rows(values_[member], total.keep[lane], values_[member], part.keep[lane], values[lane],
               problem_.value_dim);
    }
  }

  const Problem& problem_;
  int64_t members_;  // Of a chunk. Each has an entry in the next three.
  Real* row_max_;
  Real* sum_;
  Tile values_;
  Walker<Tiled> walker_;
  int32_t first_row_ = 0;
};

template <class Worker>
void run(const Problem& problem, Call& call) {
  const HeadGroups head_groups(problem);
  const int32_t chunks = chunk_count(problem.plan);
  const int workers = call.workers_for(head_groups.count * chunks, forward_cost(problem));
  auto* team = make_workers<Worker>(call, workers, problem);
  call.for_each(workers, head_groups.count * chunks, [&](int worker, int64_t task) {
    team[worker].run(head_groups[task / chunks], chunks - 1 - task % chunks);
  });
}

}  // namespace

void selected_attention(const Problem& problem, Call& call) {
  if (problem.plan.selection.choices != 0) return run<ByBlock>(problem, call);
  if (Listed::suits(problem)) return run<ByQuery<Listed>>(problem, call);
  // As in attention(), the backward pass needs the logits as Tiled rounds them.
  if (HeadGroups(problem).fold <= kDecodeMembers / 2 && !problem.stats)
    return run<ByQuery<Decode>>(problem, call);
  run<ByQuery<Tiled>>(problem, call);
}

}  // namespace attention_grid::cpu::AG_TARGET
