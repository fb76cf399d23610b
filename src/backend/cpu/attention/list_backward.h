// The backward pass for queries that each have a list of keys.
#pragma once

#include "backend/cpu/attention/selected_backward.h"

namespace attention_grid::cpu::AG_TARGET {

/// In a wave, the jobs own the gradient of q. The second loop takes the keys in stretches, whose
/// sums stay in the second-level cache while all jobs add to them. That pays on one thread too.
class ListBackward {
 public:
  /// `team` has a Gradient of job_panels() panels for each worker. Of the workers, `lone` do chains
  /// by themselves, and all share `shared` chains.
  ListBackward(const Problem& problem, const Gradients& gradients, bool adds, Call& call,
               Gradient* team, int workers, int lone, int64_t shared);

  void run(int worker, const SelectedChain& chain) const;

  /// The chains must have no gradient of a bias.
  void share(const SelectedChain* chains, int64_t count) const;

 private:
  struct Job;
  struct Products;

  void run_job(int worker, const SelectedChain& chain, int64_t index, Job& job) const;
  static Span keys_of(const Job* jobs, int64_t count);
  void add_terms(int worker, const SelectedChain& chain, const Job* jobs, int64_t count, int side,
                 Span rows) const;

  const Problem& p_;
  const Gradients& g_;
  Call& call_;
  Gradient* team_;
  int workers_;
  KvSplit split_;
  HeadGroups head_groups_;
  int members_;          // Of a job, at most.
  int64_t query_jobs_;   // Of a query and head group,
  int64_t chain_jobs_;   // and of a chain.
  int64_t stretch_;      // The most keys in one.
  int64_t lone_wave_;    // The jobs of one chain in a wave,
  int64_t shared_wave_;  // in either case.
  Job* jobs_;
  Products* products_;
};

}  // namespace attention_grid::cpu::AG_TARGET
