// The attention kernels of one target.
#pragma once

#include "core/call.h"
#include "problem/attention/problem.h"

namespace attention_grid::cpu::AG_TARGET {

void attention(const Problem& problem, Call& call);
void selected_attention(const Problem& problem, Call& call);
void attention_backward(const Problem& problem, const Gradients& gradients, Call& call);
void add_attention_gradients(const Problem& problem, const Gradients& gradients, Call& call);

/// About how many multiply-adds the forward pass takes.
AG_INLINE double forward_cost(const Problem& p) {
  const Selection& chosen = p.plan.selection;
  const int64_t keys = lesser<int64_t>(
      p.plan.keys, chosen ? chosen.list_length + int64_t{chosen.choices} * chosen.block_size
                          : int64_t{p.plan.left} + p.plan.right + 1);
  return static_cast<double>(p.batch) * p.heads * p.plan.queries *
         static_cast<double>(greater<int64_t>(keys, 16)) * (p.head_dim + p.value_dim + 16);
}

/// Call::for_each for independent tasks that cost `cost` in all. Cheap ones are drawn several at a
/// time, since a draw moves a cache line between cores, as do neighbouring rows of the results.
/// With draws enough to even out the workers, batches are longer still: a worker that knows its
/// next task can prefetch for it.
AG_INLINE void for_each_in_batches(const Call& call, int workers, int64_t tasks, double cost,
                                   const auto& body) {
  const auto batch_within = [=](double most_cost, int64_t draws) {
    return lesser(tasks / (draws * workers),
                  static_cast<int64_t>(most_cost * static_cast<double>(tasks) / cost));
  };
  const int64_t batch = greater<int64_t>(1, greater(batch_within(3e5, 2), batch_within(16e6, 8)));
  call.for_each(workers, ceil_div(tasks, batch), [&](int worker, int64_t index) {
    const int64_t end = lesser(tasks, (index + 1) * batch);
    for (int64_t task = index * batch; task < end; ++task) body(worker, task);
  });
}

}  // namespace attention_grid::cpu::AG_TARGET
