#include "backend/cpu/attention/block_backward.h"

#include "backend/cpu/attention/selection.h"
#include "core/scratch.h"

namespace attention_grid::cpu::AG_TARGET {

BlockBackward::BlockBackward(const Problem& problem, const Gradients& gradients, bool adds,
                             Call& call, Gradient* team, int workers)
    : p_(problem),
      g_(gradients),
      call_(call),
      team_(team),
      workers_(workers),
      head_groups_(problem),
      chunks_(int64_t{head_groups_.group / head_groups_.fold} * chunk_count(p_.plan)),
      chunk_members_(int64_t{head_groups_.fold} * p_.plan.selection.chunk *
                     p_.plan.selection.choices),
      leads_{{0, p_.plan.keys}, g_.q, adds} {
  if (g_.q.dtype != kRealDType) {
    leads_.q = allocate_tensor(
        kRealDType, {p_.batch, p_.heads, p_.plan.queries, round_up(p_.head_dim, kLanes)}, call_);
  }
  blocks_ = {leads_.slots, leads_.q, true, false};
}

void BlockBackward::run_jobs(int worker, const SelectedChain& chain, const HeadGroup& head_group,
                             Span slots, KvSplit split) const {
  const KeySums sums = chain.sums_at(p_, slots.begin);
  const Tile terms = split.terms;
  for_each_job(p_.plan, head_group, slots, job_panels(p_, Gradient::kMembers),
               [&](const HeadGroup& job, int64_t member) {
                 if (terms.data != nullptr)
                   split.terms = terms.from(member - int64_t{slots.begin} * job.fold);
                 team_[worker].run(job, member, sums, {}, split);
               });
}

void BlockBackward::add_terms(const HeadGroup& head_group, Span slots, Tile terms) const {
  for_each_job(p_.plan, head_group, slots, 1, [&](const HeadGroup& job, int64_t member) {
    Panel panel;
    assign_panels(p_, job, member, 1, &panel);
    int64_t offsets[kPanel];
    panel.offsets(leads_.q, offsets);
    add_rows(terms.from(member - int64_t{slots.begin} * job.fold),
             {leads_.q, offsets, panel.count, p_.head_dim}, static_cast<Real>(p_.mods.scale));
  });
}

void BlockBackward::write_queries(const HeadGroup& head_group, Span rows) const {
  if (leads_.q.data == g_.q.data) return;
  for (int32_t head = head_group.head; head < head_group.head + head_group.fold; ++head) {
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const int64_t offset = g_.q.offset(head_group.b, head, row);
      store_rows({leads_.q.at<Real>(head_group.b, head, row), 0}, {g_.q, &offset, 1, p_.head_dim});
    }
  }
}

void BlockBackward::run(int worker, const SelectedChain& chain) const {
  const Plan& plan = p_.plan;
  for (int64_t i = 0; i < chunks_; ++i) {
    const HeadGroup head_group = head_groups_[chain.head_group + i / chunk_count(plan)];
    const int64_t chunk = i % chunk_count(plan);
    run_jobs(worker, chain, head_group, lead_slots(plan, chunk), leads_);
    for_each_block(plan, head_group, chunk, {},
                   [&](Span slots) { run_jobs(worker, chain, head_group, slots, blocks_); });
    write_queries(head_group, chunk_rows(plan, chunk));
  }
}

void BlockBackward::share(const SelectedChain* chains, int64_t count) const {
  const int64_t most = lesser(count, chunks_in_wave(p_.plan, workers_));
  const int64_t stride = round_up(p_.head_dim, kLanes);
  const Tile terms = {call_.allocate<Real>(most * chunk_members_ * stride), stride};
  for (int64_t first = 0; first < count; first += most) {
    for (int64_t wave = 0; wave < chunks_; ++wave)
      run_wave(chains + first, lesser(most, count - first), wave, terms);
  }
}

void BlockBackward::run_wave(const SelectedChain* chains, int64_t count, int64_t wave,
                             Tile terms) const {
  const Plan& plan = p_.plan;
  const int64_t chunk = wave % chunk_count(plan);
  const Span leads = lead_slots(plan, chunk);
  const auto head_group_of = [&](int64_t task) {
    return head_groups_[chains[task % count].head_group + wave / chunk_count(plan)];
  };
  const auto terms_of = [&](int64_t task, Span slots) {
    return terms.from(task % count * chunk_members_ +
                      int64_t{slots.begin - leads.end} * head_groups_.fold);
  };
  const int64_t block_shares = ceil_div(kBlockTasksPerWorker * workers_, count);
  call_.for_each(workers_, count * (1 + block_shares), [&](int worker, int64_t task) {
    const HeadGroup head_group = head_group_of(task);
    const SelectedChain& chain = chains[task % count];
    if (task < count) return run_jobs(worker, chain, head_group, leads, leads_);
    for_each_block(plan, head_group, chunk, {task / count - 1, block_shares}, [&](Span slots) {
      KvSplit split = blocks_;
      split.terms = terms_of(task, slots);
      run_jobs(worker, chain, head_group, slots, split);
    });
  });
  const auto row_shares = ceil_div<int64_t>(workers_, count);
  call_.for_each(workers_, count * row_shares, [&](int /*worker*/, int64_t task) {
    [[maybe_unused]] const FlushToZero flush;
    const HeadGroup head_group = head_group_of(task);
    const Span rows = Share{task / count, row_shares}.of(chunk_rows(plan, chunk));
    for_each_run_of(plan, head_group, chunk, rows,
                    [&](Span slots) { add_terms(head_group, slots, terms_of(task, slots)); });
    write_queries(head_group, rows);
  });
}

}  // namespace attention_grid::cpu::AG_TARGET
