#include "backend/cpu/attention/list_backward.h"

#include "backend/cpu/attention/entry.h"
#include "backend/cpu/attention/selection.h"

namespace attention_grid::cpu::AG_TARGET {
namespace {

/// The keys whose terms are added in one product.
constexpr int kKeys = 96;

/// The first of `count` rising rows that is not below `row`.
int32_t lower_bound(const int32_t* rows, int32_t count, int32_t row) {
  int32_t first = 0;
  for (; count > 0; count /= 2) first += rows[first + count / 2] < row ? count - count / 2 : 0;
  return first;
}

KeyTerms take_terms(Arena& arena, const Problem& problem, int members, int width) {
  // A vector that is stored past the end of a short row is overwritten by the next row.
  const int depth = ceil_div(members, kPair);
  const int64_t stride = depth < kLanes ? depth : round_up(depth, kLanes);
  const int64_t row = tile_stride(width);
  constexpr int kSpareRows = greater(kLanes, ListProducts::kStrip);
  return {{arena.take<Real>(stride * (problem.plan.selection.list_length + kSpareRows)), stride},
          {arena.take<Real>(depth * row), row}};
}

}  // namespace

/// The heads of one query that go through its list together, and what they have put aside.
struct alignas(kCacheLine) ListBackward::Job {
  Job(Arena& arena, const Problem& problem, int most_members)
      : terms{take_terms(arena, problem, most_members, problem.head_dim),
              take_terms(arena, problem, most_members, problem.value_dim)} {}

  KeyTerms terms[2];  // For k and v.
  const int32_t* list = nullptr;
  int32_t length = 0;
  int members = 0;
};

/// For sums whose rows are not of whole vectors.
struct ListBackward::Products {
  Products(Arena& arena, int width) : tile(arena.tile(kKeys, width)) {}

  Tile tile;
};

ListBackward::ListBackward(const Problem& problem, const Gradients& gradients, bool adds,
                           Call& call, Gradient* team, int workers, int lone, int64_t shared)
    : p_(problem),
      g_(gradients),
      call_(call),
      team_(team),
      workers_(workers),
      split_{{0, p_.plan.keys}, g_.q, adds},
      head_groups_(problem),
      members_(lesser(head_groups_.fold, Gradient::kMembers)),
      query_jobs_(ceil_div(head_groups_.fold, members_)),
      chain_jobs_(query_jobs_ * p_.plan.queries * (head_groups_.group / head_groups_.fold)) {
  constexpr int64_t kWorkerBytes = 2 << 20;
  constexpr int64_t kStretchBytes = 256 << 10;
  const int width = greater(greater(p_.head_dim, p_.value_dim), 1);
  // A stretch reads each job's rows of q or dout, which its keys must outweigh.
  stretch_ = greater(kStretchBytes / int64_t{sizeof(Real)} / width,
                     int64_t{4} * members_ * p_.plan.keys / p_.plan.selection.list_length);
  Arena bytes;
  [[maybe_unused]] const Job measured(bytes, p_, members_);
  const auto each = clamped<int64_t>(kWorkerBytes / bytes.used(), 2, 64);
  lone_wave_ = lesser(chain_jobs_, each);
  shared_wave_ = shared == 0 ? 0 : lesser(chain_jobs_, ceil_div(each * workers, shared));
  jobs_ = make_workers<Job>(call, greater(lone * lone_wave_, shared * shared_wave_), p_, members_);
  products_ = make_workers<Products>(call, workers, adds ? width : 0);
}

void ListBackward::run_job(int worker, const SelectedChain& chain, int64_t index, Job& job) const {
  const Plan& plan = p_.plan;
  const auto row = static_cast<int32_t>(index / query_jobs_ % plan.queries);
  const auto head = static_cast<int32_t>(index % query_jobs_) * members_;
  HeadGroup head_group = head_groups_[chain.head_group + index / query_jobs_ / plan.queries];
  head_group.slots_end = row + 1;
  job.list =
      plan.key_rows.at(head_group.b, head_group.head) + int64_t{row} * plan.selection.list_length;
  job.length = plan.row_spans(head_group.b, head_group.head, row).near.end;
  job.members = lesser(members_, head_group.fold - head);
  KeySums sums = chain.sums_at(p_, row);
  sums.later = job.terms;
  team_[worker].run(head_group, int64_t{row} * head_group.fold + head, sums, {}, split_);
}

Span ListBackward::keys_of(const Job* jobs, int64_t count) {
  Span keys;
  for (const Job* job = jobs; job < jobs + count; ++job) {
    if (job->length > 0) keys = hull(keys, {job->list[0], job->list[job->length - 1] + 1});
  }
  return keys;
}

void ListBackward::add_terms(int worker, const SelectedChain& chain, const Job* jobs, int64_t count,
                             int side, Span rows) const {
  [[maybe_unused]] const FlushToZero flush;
  const HeadGroup head_group = head_groups_[chain.head_group];
  const Strided& sums = side == 0 ? chain.sums.k : chain.sums.v;
  const int64_t start = sums.offset(head_group.b, head_group.kv_head);
  const int width = side == 0 ? p_.head_dim : p_.value_dim;
  const Real factor = side == 0 ? static_cast<Real>(p_.mods.scale) : 1;
  const bool whole_vectors = !split_.adds || (sums.column == 1 && width % kLanes == 0);
  const auto slots_of = [rows](const Job& job) {
    const int32_t end = lower_bound(job.list, job.length, rows.end);
    return Span{lower_bound(job.list, end, rows.begin), end};
  };
  PrefetchQueue ahead;
  Span next = slots_of(jobs[0]);
  for (const Job* job = jobs; job < jobs + count && width > 0; ++job) {
    const KeyTerms& terms = job->terms[side];
    const Span slots = next;
    // What the next job has put aside may lie in the cache of another core.
    ahead.clear(4);
    if (job + 1 < jobs + count && !(next = slots_of(job[1])).empty()) {
      const KeyTerms& later = job[1].terms[side];
      ahead.push(later.rows.data, later.rows[ceil_div(job[1].members, kPair)]);
      ahead.push(later.factors[next.begin], later.factors[next.end]);
    }
    for (int32_t first = slots.begin; first < slots.end; first += kKeys) {
      const Extent extent = {lesser(kKeys, slots.end - first), width, job->members, &ahead};
      const Broadcast left = by_rows(terms.factors.from(first));
      if (whole_vectors) {
        multiply_scatter(left, terms.rows, {static_cast<Real*>(sums.data) + start, sums.row},
                         job->list + first, extent, factor);
        continue;
      }
      int64_t offsets[kKeys];
      for (int i = 0; i < extent.rows; ++i) offsets[i] = start + job->list[first + i] * sums.row;
      multiply(left, terms.rows, products_[worker].tile, extent);
      add_rows(products_[worker].tile, {sums, offsets, extent.rows, width}, factor);
    }
  }
}

void ListBackward::run(int worker, const SelectedChain& chain) const {
  Job* jobs = jobs_ + worker * lone_wave_;
  for (int64_t first = 0; first < chain_jobs_; first += lone_wave_) {
    const int64_t size = lesser(lone_wave_, chain_jobs_ - first);
    for (int64_t i = 0; i < size; ++i) run_job(worker, chain, first + i, jobs[i]);
    const Span keys = keys_of(jobs, size);
    const auto stretches = ceil_div<int64_t>(keys.end - keys.begin, stretch_);
    for (int side = 0; side < 2; ++side) {
      for (int64_t i = 0; i < stretches; ++i)
        add_terms(worker, chain, jobs, size, side, Share{i, stretches}.of(keys));
    }
  }
}

void ListBackward::share(const SelectedChain* chains, int64_t count) const {
  const double job_cost =
      forward_cost(p_) / static_cast<double>(p_.batch * p_.kv_heads * chain_jobs_);
  for (int64_t first = 0; first < chain_jobs_; first += shared_wave_) {
    const int64_t size = lesser(shared_wave_, chain_jobs_ - first);
    for_each_in_batches(call_, workers_, count * size, job_cost * static_cast<double>(count * size),
                        [&](int worker, int64_t task) {
                          run_job(worker, chains[task / size], first + task % size, jobs_[task]);
                        });
    const Span keys = keys_of(jobs_, count * size);
    const int64_t stretches = greater(ceil_div<int64_t>(keys.end - keys.begin, stretch_),
                                      ceil_div<int64_t>(workers_, count));
    call_.for_each(workers_, 2 * count * stretches, [&](int worker, int64_t task) {
      const int64_t chain = task / stretches % count;
      add_terms(worker, chains[chain], jobs_ + chain * size, size,
                static_cast<int>(task / stretches / count),
                Share{task % stretches, stretches}.of(keys));
    });
  }
}

}  // namespace attention_grid::cpu::AG_TARGET
