#include "backend/cpu/attention/teams.h"

#include "backend/cpu/tile/scratch.h"
#include "core/broadcast.h"
#include "core/scratch.h"

namespace attention_grid::cpu::AG_TARGET {

// The order of the sums depends on the shape alone. If that leaves most workers idle, each chain
// gets a copy, and these are added as the chains of a shard would have added to theirs.
Teams::Teams(const Problem& problem, const Strided& gradient, int64_t runs, bool adds_once,
             double cost, Call& call)
    : p_(problem),
      gradient_(gradient),
      call_(call),
      batch_(gradient && gradient.batch == 0 ? p_.batch : 1),
      heads_(gradient && gradient.head == 0 ? p_.kv_heads : 1),
      members_(batch_ * heads_) {
  constexpr int64_t kWantedTasks = 64;
  constexpr int64_t kFewestChains = 8;  // A copy costs a third of the time of a chain.
  constexpr int64_t kMostEntries = 1 << 24;
  if (gradient) size_ = own_extents(gradient, {p_.batch, p_.heads, p_.plan.queries, p_.plan.keys});
  const int64_t chains = members_;
  if (chains == 1) return;
  const int64_t tasks = count() * runs;
  const int64_t most = kMostEntries / size_.row_count() / greater<int64_t>(size_.columns, 1);
  shards_ = greater<int64_t>(
      lesser(lesser(chains / kFewestChains, ceil_div(kWantedTasks, tasks)), most), 1);
  while (chains % shards_ != 0) --shards_;
  const bool one_pair =
      gradient.row != 0 && gradient.column != 0 && (gradient.head != 0 || p_.group() == 1);
  if (adds_once && one_pair && chains <= most &&
      call.workers_for(tasks * chains, cost) > 2 * tasks * shards_) {
    joined_ = chains / shards_;
    shards_ = chains;
  }
  members_ = chains / shards_;
  if (shards_ > 1) copies_ = call.allocate<Real>((shards_ - 1) * size_.row_count() * size_.columns);
}

Chain Teams::chain(int64_t team, int64_t member, int64_t slot) const {
  const int64_t whole = team / shards_;
  const int64_t index = team % shards_ * members_ + member;
  const int64_t in_sequence = p_.kv_heads / heads_;
  return {whole / in_sequence + index / heads_,
          static_cast<int32_t>(whole % in_sequence + index % heads_), slot};
}

Strided Teams::sums_of_shard(int64_t shard) const {
  if (shard == 0) return gradient_;
  return row_major(copies_ + (shard - 1) * size_.row_count() * size_.columns, kRealDType, size_);
}

Strided Teams::sums(Chain chain) const {
  if (shards_ == 1) return gradient_;
  return sums_of_shard((chain.b % batch_ * heads_ + chain.kv_head % heads_) / members_);
}

/// Calls `body(b, head, rows)` for strips of rows that cover the gradient.
void Teams::for_each_strip(int workers, const auto& body) const {
  constexpr int32_t kRows = 16;
  const auto rows = static_cast<int32_t>(size_.rows);
  const int64_t strips = ceil_div(rows, kRows);
  call_.for_each(workers, size_.batch * size_.heads * strips, [&](int /*worker*/, int64_t task) {
    const auto first = static_cast<int32_t>(task % strips) * kRows;
    body(task / strips / size_.heads, task / strips % size_.heads,
         Span{first, lesser(first + kRows, rows)});
  });
}

void Teams::clear(int workers) const {
  if (!gradient_) return;
  for_each_strip(workers, [this](int64_t b, int64_t head, Span rows) {
    for (int64_t shard = 0; shard < shards_; ++shard) {
      const Strided part = sums_of_shard(shard);
      for (int32_t row = rows.begin; row < rows.end; ++row) {
        Real* entries = part.at<Real>(b, head, row);
        if (part.column == 1) __builtin_memset(entries, 0, size_.columns * sizeof(Real));
        for (int64_t c = 0; c < size_.columns && part.column != 1; ++c)
          entries[c * part.column] = 0;
      }
    }
  });
}

void Teams::add_copies(int workers) const {
  if (shards_ == 1) return;
  for_each_strip(workers, [this](int64_t b, int64_t head, Span rows) {
    [[maybe_unused]] const FlushToZero flush;
    const auto add = [&](int64_t shard, int64_t to_shard) {
      const Strided from = sums_of_shard(shard);
      const Strided to = sums_of_shard(to_shard);
      for (int32_t row = rows.begin; row < rows.end; ++row) {
        const int64_t offset = to.offset(b, head, row);
        add_rows({from.at<Real>(b, head, row), 0},
                 {to, &offset, 1, static_cast<int>(size_.columns)});
      }
    };
    for (int64_t first = 0; first < shards_; first += joined_) {
      for (int64_t shard = first + 1; shard < first + joined_; ++shard) add(shard, first);
      if (first > 0) add(first, 0);
    }
  });
}

}  // namespace attention_grid::cpu::AG_TARGET
